"""Queues and batches the tail's work, and caches autograd graphs and decoders."""
