"""Stores this device's credentials, in one file for each server."""

from pathlib import Path
from urllib.parse import quote

from salt_common.protocol.address import Address
from salt_common.protocol.credentials import Credentials
from salt_common.utils.files import write_file_atomically
from salt_common.utils.paths import get_config_directory


def load_credentials(address: Address) -> Credentials | None:
    """Return the stored credentials for `address`, or None if there are none."""
    path = _get_credentials_path(address)
    return Credentials.read(path) if path.exists() else None


def store_credentials(address: Address, credentials: Credentials) -> Path:
    """Write the credentials for `address` to a file that only its owner can read, and return its path."""
    path = _get_credentials_path(address)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_file_atomically(path, credentials.to_bytes(), mode=0o600)
    return path


def format_login_hint(address: Address) -> str:
    """Return the commands that give this device credentials for `address`."""
    return f"On the server run: salt-server grant NAME > FILE. Then here: salt-client login --server {address} FILE"


def _get_credentials_path(address: Address) -> Path:
    return get_config_directory() / "credentials" / f"{quote(address.host, safe='')}_{address.port}.json"
