"""Evaluates an affine map on features that the server cannot read. See docs/encrypted-prediction.md."""
