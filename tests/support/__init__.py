"""Servers, proxies and inputs that tests and benchmarks share."""
