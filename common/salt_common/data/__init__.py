"""Loads, splits, preprocesses and augments labeled images."""
