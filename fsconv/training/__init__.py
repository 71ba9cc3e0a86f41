"""One training loop, cross-validation, the model file and prediction."""
