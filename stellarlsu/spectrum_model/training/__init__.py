"""Training a spectrum model. Nothing here is read by a prediction."""
