"""Decodes, validates and splits a user's labeled images for one run."""
