"""A party's batch work, split over `workers` workers. `docs/how-to/workers.md` describes them."""
