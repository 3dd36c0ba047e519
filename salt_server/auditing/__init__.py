"""Measures how fast a device could copy or fool a tail. See docs/vendor-audit.md."""
