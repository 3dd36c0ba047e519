"""Parses and formats HOST:PORT addresses."""

import ipaddress
from dataclasses import dataclass
from urllib.parse import urlsplit

from salt_common.errors import InputError

DEFAULT_ADDRESS = "127.0.0.1:50051"


@dataclass(frozen=True)
class Address:
    """A host name or IP address, and a port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Parse HOST:PORT, with an IPv6 host in brackets. Raise InputError if `text` has another form."""
        try:
            parts = urlsplit(f"//{text.strip()}")
            if parts.hostname and parts.port is not None and not parts.path and "@" not in text:
                return cls(parts.hostname, parts.port)
        except ValueError:
            pass
        raise InputError(f"{text!r} is not an address. Write HOST:PORT, such as {DEFAULT_ADDRESS} or [::1]:50051.")

    @property
    def is_loopback(self) -> bool:
        """Whether the host is "localhost" or a loopback IP address. No name is resolved."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
