"""Simulated element drops, and the paper's bandwidth model."""
