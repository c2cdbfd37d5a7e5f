"""`task: describe`: statistics of the joint table, with a module for each."""
