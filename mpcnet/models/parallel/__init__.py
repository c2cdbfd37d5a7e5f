"""A model's work on a batch, split over a party's workers."""
