"""Training throughput against the peers."""
