"""The connected model, and prediction."""
