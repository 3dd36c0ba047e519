"""gRPC and QUIC connections to a server."""
