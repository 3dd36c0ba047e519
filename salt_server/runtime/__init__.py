"""Executes a frozen network on a device."""
