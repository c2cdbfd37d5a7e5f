"""Running a job on shapes alone, to learn what it will send, use, take and reveal."""

from mpcnet.plan.dry_run import rehearse
from mpcnet.plan.needs import Needs

__all__ = ["Needs", "rehearse"]
