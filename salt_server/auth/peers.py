"""Interprets the address of a call's connection."""

import functools
from urllib.parse import unquote

from salt_common.utils.tcp import normalize_host
from salt_server.limits import MAX_CONNECTIONS


def parse_peer(peer: str) -> tuple[str, int]:
    """Return the host and the port of gRPC's `ipv4:HOST:PORT` or `ipv6:[HOST]:PORT`, or of `udp:HOST:PORT`."""
    host, _, port = unquote(peer).partition(":")[2].rpartition(":")
    return normalize_host(host.strip("[]")), int(port)


@functools.lru_cache(MAX_CONNECTIONS)
def get_device_id(client_id: str) -> str:
    """Return an ID that all connections of a client's device share: the name of its token, or else its host.

    Args:
        client_id: The result of `AdmissionController.authenticate`. A token's name has no colon, and a peer has.
    """
    return f"host:{parse_peer(client_id)[0]}" if ":" in client_id else client_id
