"""The server's resource limits and their defaults. docs/limits.md lists them for users."""

MAX_OPEN_CALLS = 4096  # queued calls, uploads and downloads
MAX_QUEUED_CALLS = 256  # queued calls. Beyond this count, a client has only its reserved calls
MAX_OPEN_CALLS_PER_CLIENT = 16
RESERVED_CALLS_PER_CLIENT = 4
CLIENT_CALLS_PER_SECOND = 1000.0

QUEUE_BYTES = 1 << 30
RESERVED_BYTES_PER_CLIENT = 4 << 20
MAX_METADATA_BYTES = 64 << 10  # of one request, excluding its bytes fields

MAX_CONNECTIONS = 16384
MAX_CONNECTION_AGE_SECONDS = 600.0
STALL_TIMEOUT_SECONDS = 60.0

MAX_DYNAMIC_BATCH_SIZE = 32
MAX_WORKERS = 256

MAX_CACHED_GRAPHS = 256
MAX_CACHED_GRAPHS_PER_CLIENT = 16
GRAPH_TTL_SECONDS = 60.0
GRAPH_CACHE_BYTES = 4 << 30

MAX_QUIC_CONNECTIONS = 4096
MAX_QUIC_CONNECTIONS_PER_CLIENT = 16
MIN_RECEIVED_FRACTION = 0.25  # of a datagram prediction's features
