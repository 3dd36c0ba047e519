"""The server's configuration."""

import secrets
import socket
from dataclasses import dataclass, field
from pathlib import Path

from salt_common.errors import InputError
from salt_common.protocol.address import DEFAULT_ADDRESS, Address
from salt_common.utils.paths import get_config_directory
from salt_server.limits import (
    CLIENT_CALLS_PER_SECOND,
    MAX_CONNECTION_AGE_SECONDS,
    MAX_DYNAMIC_BATCH_SIZE,
    QUEUE_BYTES,
    STALL_TIMEOUT_SECONDS,
)


@dataclass(frozen=True)
class ServerConfig:
    """The ports, security mode and limits of a server. The fields up to `workers` are options of `salt-server serve`.

    Args:
        listen: The HOST:PORT of the gRPC endpoint. Port 0 selects a free port.
        insecure: Disable TLS and tokens, which are the default on any address but loopback.
        secure: Enable TLS and tokens on loopback too.
        state: The directory of the certificate and the token store, or None for the default.
        health: The HOST:PORT of a plaintext endpoint for health checks.
        metrics: The HOST:PORT of a plaintext endpoint for Prometheus.
        rate: The maximum number of calls per second of one client.
        shared_batch: The maximum number of predictions in one dynamic batch.
        datagram: Also serve predictions over QUIC, on the UDP port of `listen`.
        ledger: The URL of the usage database, or None for a SQLite file in the state directory.
        workers: The number of processes that listen on `listen`.
        worker_index: The index of this process. Only worker 0 serves QUIC, health checks and metrics.
        stores_usage: Whether to write the ledger.
        max_connection_age_seconds: The age at which a client must reconnect, so that load spreads to new replicas.
        stall_timeout_seconds: The time after which a transfer without progress is aborted.
        queue_bytes: The memory budget of queued calls, uploads and downloads.
        server_id: Identifies the server, with all its workers, to a device that sends secret shares.
    """

    listen: str = DEFAULT_ADDRESS
    insecure: bool = False
    secure: bool = False
    state: Path | None = None
    health: str | None = None
    metrics: str | None = None
    rate: float = CLIENT_CALLS_PER_SECOND
    shared_batch: int = MAX_DYNAMIC_BATCH_SIZE
    datagram: bool = False
    ledger: str | None = field(default=None, repr=False)  # it may have a password
    workers: int = 1
    worker_index: int = 0
    stores_usage: bool = True
    max_connection_age_seconds: float = MAX_CONNECTION_AGE_SECONDS
    stall_timeout_seconds: float = STALL_TIMEOUT_SECONDS
    queue_bytes: int = QUEUE_BYTES
    server_id: bytes = field(default_factory=lambda: secrets.token_bytes(16), compare=False)

    @property
    def uses_tls(self) -> bool:
        """Whether the server uses TLS and requires a token on every call."""
        return self.secure or not (self.insecure or Address.parse(self.listen).is_loopback)

    @property
    def state_directory(self) -> Path:
        """The value of `state`, or its default."""
        return get_state_directory(self.state)

    def validate(self) -> None:
        """Check the options and the ports. This is fast enough to run before the model is loaded.

        Raises:
            InputError: Both `secure` and `insecure` are set, or an address is invalid or cannot be bound.
        """
        if self.secure and self.insecure:
            raise InputError("--secure and --insecure are mutually exclusive. Pass only one of them.")
        for option, address in (("--listen", self.listen), ("--health", self.health), ("--metrics", self.metrics)):
            if address is not None:
                _check_bindable(option, Address.parse(address))


def get_state_directory(override: Path | None = None) -> Path:
    """Return the directory of the certificate and the token store, which all replicas read."""
    return override or get_config_directory() / "server"


def _check_bindable(option: str, address: Address) -> None:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        socket.create_server((address.host, address.port), family=family).close()
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise InputError(f"Cannot listen on {address}: {reason}. Choose another address with {option}.") from error
