"""The client's torch modules."""
