"""Splits a model into a head and a tail."""
