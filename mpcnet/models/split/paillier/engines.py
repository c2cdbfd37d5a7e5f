"""A party's two engines: one with no peer, for its own layers, and one with peers but no shares."""

from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt

from mpcnet.errors import ProgramError
from mpcnet.net import Channel
from mpcnet.online import Tensor
from mpcnet.online.alone import alone
from mpcnet.online.protocols.base import Protocol
from mpcnet.online.protocols.planned import PlannedChannel


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise ProgramError("protocol paillier has no shared tensors; use replicated or additive")


class NoShares(Protocol):
    """The protocol of a split network's `Party`, so that no tensor can reach a peer."""

    name = "paillier"
    has_shares = False

    constant = input = open = random = bilinear = truncate = _refuse
    sign = decompose = and_ = invert = b2a = select = _refuse

    @classmethod
    def planned(cls, channel: PlannedChannel, dealer: bool = False) -> Protocol:
        return _PlannedNoShares(channel)


class _PlannedNoShares(NoShares):
    dry_run = True

    def require_memory(self, size: int, what: str) -> None:
        """A dry run allocates nothing."""


def work_alone(channel: Channel, precision: int) -> None:
    """Make a local engine the current one, so that tensors are computed in the clear."""
    alone({}, channel, precision=precision)


def values_of(tensor: Tensor) -> npt.NDArray[np.float64]:
    """The clear values of a tensor on the local engine."""
    values = tensor.detach().reveal(name="its own")
    assert values is not None
    return values
