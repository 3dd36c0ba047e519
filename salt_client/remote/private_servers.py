"""Records the servers from which this device has hidden its features, so that a forgotten adapter cannot leak them."""

import logging
from pathlib import Path
from urllib.parse import quote

from salt_client.remote.tail_client import TailClient
from salt_common.errors import InputError
from salt_common.protocol.address import Address
from salt_common.utils.files import write_private_file
from salt_common.utils.formats import encode_json
from salt_common.utils.paths import get_config_directory

log = logging.getLogger(__name__)

FORMAT = 1


def record_private_server(address: Address) -> None:
    """Record that features for `address` are defended. A failure to write is logged, not raised."""
    path = _get_record_path(address)
    try:
        if not path.exists():
            path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.parent.mkdir(mode=0o700, exist_ok=True)
            write_private_file(path, encode_json({"format": FORMAT, "server": str(address)}))
    except OSError as error:
        log.warning("Cannot write %s: %s. A later command without --adapter will not be refused.", path, error.strerror)


def reject_clean_features(tail_client: TailClient) -> None:
    """Raise InputError if `tail_client` has no defense, and its server is recorded as private."""
    address = tail_client.transport.address
    if not tail_client.channel.is_defended and _get_record_path(address).exists():
        raise InputError(
            f"This device has used a privacy defense with {address}, and with no adapter it would send clean features."
            "\nGive --adapter, or pass --allow-clean-features (allow_clean_features=True in Python)."
        )


def _get_record_path(address: Address) -> Path:
    host = "localhost" if address.is_loopback else address.host
    return get_config_directory() / "private-servers" / f"{quote(host, safe='')}_{address.port}.json"
