"""Compares the throughput of SALT, LitServe and Ray Serve with that of the tail alone."""
