"""A party's batch work, split over `workers` lanes. `docs/lanes.md` describes them."""
