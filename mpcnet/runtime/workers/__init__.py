"""A party's batch work, split over `workers` workers. `docs/workers.md` describes them."""
