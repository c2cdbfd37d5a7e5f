"""The overflow guard, which checks claims in secret. docs/guard.md has the argument."""

from mpcnet.online.guard.guard import Guard, RequiredChecks

__all__ = ["Guard", "RequiredChecks"]
