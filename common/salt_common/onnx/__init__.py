"""Validates and runs ONNX graphs that come from a peer. Needs no torch."""
