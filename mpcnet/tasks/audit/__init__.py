"""`task: audit`: questions about a committed prediction, with only the answers revealed."""
