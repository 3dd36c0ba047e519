"""The protocol's limits, which the client and the server must agree on. docs/limits.md lists them for users."""

PROTOCOL_VERSION = 1

MAX_BATCH_SIZE = 1024
MAX_ELEMENTS = 1 << 25
MAX_HEAD_BYTES = 256 << 20
MAX_DECODER_BYTES = 8 << 20
MAX_INPUT_SIDE = 2048
MAX_ECHO_BYTES = 4 << 20
MAX_AFFINE_FEATURES = 1 << 18  # of one sample, in encrypted prediction
MAX_AFFINE_WEIGHTS = 1 << 25  # those features times the classes

MIN_TRANSFER_BYTES_PER_SECOND = 125

MIN_PACKETS = 16
MAX_PACKETS = 1024
PACKET_BYTES = 1080  # of payload. With its headers, a datagram then fits the 1,200 bytes that every QUIC path carries
MAX_FRAGMENT_BYTES = 1150  # of a serialized FeatureFragment
MAX_DEADLINE_SECONDS = 1.0
QUIC_IDLE_SECONDS = 60.0
