"""The protocols on shapes alone: they compute nothing, and write down what a run would do."""

from mpcnet.online.protocols.planned.base import Planned
from mpcnet.online.protocols.planned.channel import PlannedChannel, PublicChannel
from mpcnet.online.protocols.planned.rules import RULES
from mpcnet.online.protocols.planned.trace import Trace

__all__ = ["RULES", "Planned", "PlannedChannel", "PublicChannel", "Trace"]
