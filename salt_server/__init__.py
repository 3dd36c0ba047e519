"""The vendor's end: loads a model, splits it, and serves the head as a file and the tail as a service."""
