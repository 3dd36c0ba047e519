"""Renders results as HTML, terminal text and JSON."""
