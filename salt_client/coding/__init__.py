"""Fits the transform codec to a task, and derives its quantization step from a size in bytes."""
