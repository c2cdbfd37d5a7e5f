"""A module's work on batches, done in the lanes, with an account of what each layer cost there."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from mpcnet.data.batches import Joint
from mpcnet.ml import nn, no_grad
from mpcnet.ml.summary import Costs
from mpcnet.models.parallel.worker_group import Arguments, Team
from mpcnet.online import Tensor


class Work:
    """Each lane gets a copy of `function`, and of the module that it uses, as they are now."""

    def __init__(self, team: Team, module: nn.Module, function: Callable[..., Any]) -> None:
        self.team = team
        team.install(_Worker(module, function))

    def run(self, arguments: Arguments) -> list[Any]:
        """The function's results in the first lanes, one for each of the arguments."""
        return self._call("run", arguments)

    def fetch(self, arguments: Arguments) -> list[list[Tensor]]:
        """`shared` of some tables in each of the first lanes."""
        return self._call("fetch", arguments)

    def charge(self, costs: Costs) -> None:
        """Add the lanes' account of each layer to this one."""
        costs.include(self._call("layers", [()] * self.team.count))

    def _call(self, method: str, arguments: Arguments) -> list[Any]:
        idle = [None] * (self.team.count - len(arguments))
        return self.team.call(method, [*arguments, *idle])[: len(arguments)]


def shared(*tables: Joint | Tensor) -> list[Tensor]:
    """All rows of each table, in shared rounds.

    Their claims are checked at once, so it costs the same whether this is a call of its own.
    """
    engine = tables[0].engine
    with no_grad():
        rows = engine.together(*(partial(x.__getitem__, slice(None)) for x in tables))
    engine.monitor.check()
    return rows


class _Worker:
    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        self._module, self._function = module, function

    @cached_property
    def _costs(self) -> Costs:
        """`Costs` knows modules by their identity, so it must be made after unpickling."""
        return Costs(self._module)

    def run(self, *arguments: Any) -> Any:
        with self._costs:
            return self._function(*arguments)

    fetch = staticmethod(shared)

    def layers(self) -> dict[str, dict[str, float]]:
        return self._costs.layers
