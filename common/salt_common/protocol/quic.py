"""The QUIC configuration of the client and the server."""

from typing import Any

from aioquic.quic.configuration import QuicConfiguration
from aioquic.quic.congestion.base import register_congestion_control

from salt_common.limits import PROTOCOL_VERSION, QUIC_IDLE_SECONDS
from salt_common.protocol.congestion import DelayBasedWindow, FixedWindow

MAX_HELLO_BYTES = 2048
MAX_UPLOAD_SECONDS = 30.0

_MIN_MTU = 1200
_INITIAL_WINDOW_BYTES = 16 << 10  # what an unauthenticated peer can buffer. It grows 16-fold during a decoder's upload


def select_congestion_control(side: str) -> str:
    """Register the congestion control of `side`, "client" or "server", with aioquic, and return its name."""
    name = f"salt-{side}"
    register_congestion_control(name, DelayBasedWindow if side == "client" else FixedWindow)
    return name


def create_quic_configuration(*, is_client: bool, **tls_options: Any) -> QuicConfiguration:
    """Return SALT's configuration. `tls_options` are further arguments of `QuicConfiguration`."""
    return QuicConfiguration(
        is_client=is_client,
        alpn_protocols=[f"salt/{PROTOCOL_VERSION}"],
        congestion_control_algorithm=select_congestion_control("client" if is_client else "server"),
        idle_timeout=QUIC_IDLE_SECONDS,
        initial_rtt=0.025,  # so that a lost handshake packet is retransmitted early
        max_data=_INITIAL_WINDOW_BYTES,
        max_stream_data=_INITIAL_WINDOW_BYTES,
        max_datagram_frame_size=_MIN_MTU,
        max_datagram_size=_MIN_MTU,
        **tls_options,
    )
