"""The torch code that client and server share."""
