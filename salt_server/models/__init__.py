"""Loads, fingerprints and pretrains complete models, before they are split."""
