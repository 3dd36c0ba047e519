"""The gRPC, QUIC and health endpoints."""
