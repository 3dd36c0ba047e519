"""The messages and connection settings that are common to the client and the server."""
