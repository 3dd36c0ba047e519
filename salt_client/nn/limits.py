"""The limits of an adapter's size. Stored files are checked against them without torch."""

MAX_ADAPTER_DEPTH = 16
