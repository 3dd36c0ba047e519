"""Verifies a QUIC server's certificate, accepting the private authorities that gRPC accepts."""

import datetime
import ipaddress
import warnings
from collections.abc import Sequence
from typing import Any

import certifi
from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.x509 import verification
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_UNDERSTOOD_EXTENSIONS = (x509.BasicConstraints, x509.ExtendedKeyUsage, x509.KeyUsage, x509.SubjectAlternativeName)
_MALFORMED_ERRORS = (ValueError, x509.DuplicateExtension, x509.UnsupportedGeneralNameType, UnsupportedAlgorithm)


class CertificateError(Exception):
    """The certificate is not trusted. The message gives the reason."""


def verify_server(chain: Sequence[x509.Certificate], server_name: str, authority: str | None) -> None:
    """Check a certificate chain whose first key has signed the handshake.

    The Web PKI's profile is tried first. openssl's defaults do not meet it: its authorities have no key usage, and its
    certificates may be of version 1, have only a common name, or be their own authority.

    Args:
        chain: The certificates that the server sent, the leaf first.
        server_name: The expected DNS name or IP address.
        authority: The PEM certificates to trust, or None for the public authorities.

    Raises:
        CertificateError: The chain is not valid for `server_name`.
    """
    if not chain:
        raise CertificateError("the server sent no certificate")
    try:
        anchors = _load_anchors(authority)
        try:
            _verify_public_chain(chain, server_name, anchors)
        except (verification.VerificationError, ValueError):  # the latter for a name with an underscore
            if not authority:
                raise
            _verify_name(chain[0], server_name)
            _verify_private_chain(chain, anchors)
    except (verification.VerificationError, *_MALFORMED_ERRORS) as error:
        raise CertificateError(str(error)) from error


def _load_anchors(authority: str | None) -> list[x509.Certificate]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Parsed a serial number")  # of a public root, which users cannot change
        return x509.load_pem_x509_certificates((authority or certifi.contents()).encode())


def _verify_public_chain(chain: Sequence[x509.Certificate], server_name: str, anchors: list[x509.Certificate]) -> None:
    subject: x509.IPAddress | x509.DNSName
    try:
        subject = x509.IPAddress(ipaddress.ip_address(server_name))
    except ValueError:
        subject = x509.DNSName(server_name.rstrip("."))
    verifier = verification.PolicyBuilder().store(verification.Store(anchors)).build_server_verifier(subject)
    verifier.verify(chain[0], list(chain[1:]))


def _verify_private_chain(chain: Sequence[x509.Certificate], anchors: list[x509.Certificate]) -> None:
    certificate = chain[0]
    _verify_usage(certificate)
    unused_issuers = [*anchors, *chain[1:]]
    intermediate_count = 0
    while certificate not in anchors:
        issuer = next((candidate for candidate in unused_issuers if _is_issued_by(certificate, candidate)), None)
        if issuer is None:
            raise CertificateError("no trusted authority has signed it")
        _verify_usage(issuer)
        if not _can_issue(issuer, intermediate_count, is_anchor=issuer in anchors):
            raise CertificateError("its issuer may not sign certificates")
        unused_issuers.remove(issuer)
        certificate = issuer
        intermediate_count += 1


def _verify_usage(certificate: x509.Certificate) -> None:
    now = datetime.datetime.now(datetime.timezone.utc)
    if not certificate.not_valid_before_utc <= now <= certificate.not_valid_after_utc:
        raise CertificateError("a certificate in its chain has expired or is not valid yet")
    usages = _get_extension(certificate, x509.ExtendedKeyUsage)
    if usages is not None and ExtendedKeyUsageOID.SERVER_AUTH not in usages:
        raise CertificateError("its extended key usage excludes servers")
    for extension in certificate.extensions:
        is_binding = extension.critical or isinstance(extension.value, x509.NameConstraints)
        if is_binding and not isinstance(extension.value, _UNDERSTOOD_EXTENSIONS):
            raise CertificateError(f"extension {extension.oid.dotted_string} needs a chain that meets Web PKI rules")


def _verify_name(certificate: x509.Certificate, server_name: str) -> None:
    alternatives = _get_extension(certificate, x509.SubjectAlternativeName) or []
    try:
        is_match = x509.IPAddress(ipaddress.ip_address(server_name)) in alternatives
    except ValueError:
        common_names = [name.value for name in certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)]
        dns_names = [name.value for name in alternatives if isinstance(name, x509.DNSName)]
        expected = server_name.lower().rstrip(".")
        parent_domain = expected.partition(".")[2]
        patterns = {expected, f"*.{parent_domain}"} if "." in parent_domain else {expected}
        is_match = any(name.lower() in patterns for name in (dns_names if alternatives else common_names))
    if not is_match:
        raise CertificateError(f"it does not name {server_name}")


def _is_issued_by(certificate: x509.Certificate, issuer: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(issuer)
    except (InvalidSignature, TypeError, ValueError):
        return False
    return True


def _can_issue(issuer: x509.Certificate, intermediate_count: int, *, is_anchor: bool) -> bool:
    constraints = _get_extension(issuer, x509.BasicConstraints)
    if constraints is None:
        return is_anchor and issuer.version == x509.Version.v1 and issuer.subject == issuer.issuer
    key_usage = _get_extension(issuer, x509.KeyUsage)
    is_within_length = constraints.path_length is None or intermediate_count <= constraints.path_length
    return constraints.ca and is_within_length and (key_usage is None or key_usage.key_cert_sign)


def _get_extension(certificate: x509.Certificate, extension_type: type[x509.ExtensionType]) -> Any:
    try:
        return certificate.extensions.get_extension_for_class(extension_type).value
    except x509.ExtensionNotFound:
        return None
