"""The fitted pipeline: the state of a trained model, and the path from a batch to its results."""
