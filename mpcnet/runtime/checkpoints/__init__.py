"""Checkpoints of long trainings and predictions. `docs/checkpoints.md` describes them."""
