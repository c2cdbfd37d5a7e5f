"""Running a job on shapes alone, to learn what it will send, use, take and reveal."""

from mpcnet.plan.dry_run import find_needs
from mpcnet.plan.needs import Needs

__all__ = ["Needs", "find_needs"]
