"""Times the refusal of input past each limit in docs/limits.md."""
