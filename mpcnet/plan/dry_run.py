"""One party's part in running a task on the planned protocol."""

from collections.abc import Callable, Mapping
from contextvars import copy_context
from typing import TYPE_CHECKING, Any

from mpcnet.errors import ConfigError
from mpcnet.models.parallel.worker_group import using
from mpcnet.online import Party
from mpcnet.online.protocols.planned import RULES, PlannedChannel, PublicChannel
from mpcnet.plan.needs import Needs
from mpcnet.plan.worker_group import RehearsedTeam

if TYPE_CHECKING:
    from mpcnet.tasks.settings import Settings

Task = Callable[[Party], object]


def rehearse(
    channel: PublicChannel,
    settings: "Settings",
    task: Task,
    inputs: Mapping[str, Any],
    workers: int = 1,
) -> Needs:
    """The material that `task` will use. Every computing party calls it at the same point.

    Only what the task publishes or tells travels. Whatever it reveals is zeros, so a loop that
    stops on a revealed flag runs to its end.
    """
    stage = PlannedChannel(channel)
    play(stage, settings, task, inputs, workers)
    return Needs.of(stage)


def play(
    stage: PlannedChannel,
    settings: "Settings",
    task: Task,
    inputs: Mapping[str, Any],
    workers: int = 1,
) -> Party:
    """Run the task, and leave its trace on the stage."""
    if settings.protocol not in RULES:
        raise ConfigError(f"a run under {settings.protocol} cannot be planned")

    def start(on: PlannedChannel) -> Party:
        return settings.party(on, inputs, RULES[settings.protocol](on))

    def run() -> Party:
        party, team = start(stage), None
        if workers > 1:
            team = RehearsedTeam(party.engine, workers, lambda lane: start(lane).engine)
        with using(team):
            task(party)
        if team:
            team.finish()
        party.finish()
        stage.trace.cut()
        return party

    return copy_context().run(run)  # so that the current engine stays what it was
