"""`kind: boosted_trees`: gradient-boosted trees, and their revealed form."""
