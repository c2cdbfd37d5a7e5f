"""The backend of a dry run: protocols that compute nothing, and record what a run would do.

Each protocol's module has its planned counterpart, and tests compare the two. Bytes, rounds and
correlated randomness are exact. Work and memory are rough counts of the arrays in a step.
"""

from mpcnet.online.protocols.planned.base import Planned
from mpcnet.online.protocols.planned.channel import PlannedChannel, PublicChannel
from mpcnet.online.protocols.planned.trace import Trace

__all__ = ["Planned", "PlannedChannel", "PublicChannel", "Trace"]
