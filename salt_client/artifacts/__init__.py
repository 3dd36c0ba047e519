"""The adapter directory and its export."""
