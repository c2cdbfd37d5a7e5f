"""Decision trees on secret rows: binning, growing, boosting, and predicting with a forest."""
