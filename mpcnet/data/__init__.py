"""The owners' examples: how they are read, matched, encoded and shared."""
