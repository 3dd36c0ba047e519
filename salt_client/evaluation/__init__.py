"""Accuracy, significance tests and latency statistics. Importing this package's modules loads no torch."""
