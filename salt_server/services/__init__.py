"""The operations that the server offers."""
