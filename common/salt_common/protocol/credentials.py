"""The credentials file that `salt-server grant` writes and `salt-client login` stores."""

import base64
import re
import ssl
import warnings
from dataclasses import asdict, dataclass, field
from pathlib import Path

from salt_common.errors import InputError
from salt_common.utils.formats import check_format, encode_json, read_json

FORMAT = 1
SELF_SIGNED_NAME = "salt-server"
"""The issuer, subject and DNS name of the certificate that a server generates for itself."""

_MAX_TOKEN_LENGTH = 1024
_MAX_SERVER_NAME_LENGTH = 253
_REMEDY = "Copy the file again, or write a new one with salt-server grant NAME > FILE."


@dataclass(frozen=True)
class Credentials:
    """A client's token, and how to verify its server. The field names are the keys of the stored file.

    Args:
        token: The bearer token.
        authority: The trusted CA certificates as PEM, or None for the public certificate authorities.
        server_name: The name to expect in the server's certificate, or None for the host in its address.
    """

    token: str = field(repr=False)
    authority: str | None = None
    server_name: str | None = None

    def to_bytes(self) -> bytes:
        """Return the content of the credentials file."""
        return encode_json({"format": FORMAT, **asdict(self)})

    @classmethod
    def read(cls, path: Path) -> "Credentials":
        """Parse and validate the file at `path`. Raise InputError if it is unreadable or damaged."""
        document = read_json(path)
        check_format(document, FORMAT, path)
        token = document.get("token")
        authority = document.get("authority")
        server_name = document.get("server_name")
        if not isinstance(token, str) or not _is_visible_ascii(token, _MAX_TOKEN_LENGTH):
            raise InputError(f"{path} does not hold credentials: its token is missing or damaged.\n{_REMEDY}")
        if server_name is not None and not _is_visible_ascii(server_name, _MAX_SERVER_NAME_LENGTH):
            raise InputError(f"The server_name in {path} is not a host name.\n{_REMEDY}")
        if authority is not None and not _is_valid_ca_bundle(authority):
            raise InputError(f"The authority certificate in {path} is damaged.\n{_REMEDY}")
        return cls(token, authority, server_name)


def _is_visible_ascii(value: object, max_length: int) -> bool:
    return isinstance(value, str) and len(value) <= max_length and re.fullmatch("[!-~]+", value) is not None


def _is_valid_ca_bundle(pem: object) -> bool:
    if not isinstance(pem, str):
        return False
    blocks = re.findall("-----BEGIN [A-Z0-9 ]*CERTIFICATE-----([^-]*)-----END [A-Z0-9 ]*CERTIFICATE-----", pem)
    try:
        pem.encode()  # JSON can hold lone surrogates
        certificates = [base64.b64decode("".join(block.split()), validate=True) for block in blocks]
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=b"".join(certificates))
    except (ssl.SSLError, ValueError):
        return False
    has_only_complete_blocks = len(blocks) > 0 and pem.count("CERTIFICATE-----") == 2 * len(blocks)
    return has_only_complete_blocks and not any(map(_has_invalid_signature, certificates))


def _has_invalid_signature(der: bytes) -> bool:
    """Return whether a self-signed certificate is corrupted. Most corruption shows only in the signature."""
    from cryptography import x509
    from cryptography.exceptions import InvalidSignature

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about legacy encodings in public root certificates
            certificate = x509.load_der_x509_certificate(der)
            certificate.verify_directly_issued_by(certificate)
    except InvalidSignature:
        return True
    except Exception:
        # An operator's certificate may be an intermediate, or use a legacy algorithm. A generated one is neither.
        return der.count(SELF_SIGNED_NAME.encode()) >= 2
    return False
