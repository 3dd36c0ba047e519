"""Default timeouts. The CLI imports them without loading a transport."""

RETRY_TIMEOUT_SECONDS = 300.0
DEADLINE_SECONDS = 0.02  # of a datagram request
