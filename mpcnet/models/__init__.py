"""The model kinds, each with its training, predicting and saving."""
