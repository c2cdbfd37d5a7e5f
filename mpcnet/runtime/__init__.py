"""One party's run: its session, workers, checkpoints and outputs."""
