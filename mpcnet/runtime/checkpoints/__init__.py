"""Checkpoints of long trainings and predictions. `docs/how-to/checkpoints.md` describes them."""
