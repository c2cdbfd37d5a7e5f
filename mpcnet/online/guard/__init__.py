"""The overflow guard, which checks claims in secret: see docs/design/overflow-guard.md."""

from mpcnet.online.guard.guard import Guard, RequiredChecks

__all__ = ["Guard", "RequiredChecks"]
