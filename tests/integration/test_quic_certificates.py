"""Certificates as the openssl command makes them, over gRPC and QUIC."""

import shutil
import subprocess
from dataclasses import replace

import pytest

import salt_client
from salt_client.transport.grpc import GrpcTransport
from salt_client.transport.quic import QuicTransport
from salt_common.errors import AccessError
from salt_common.protocol.credentials import Credentials
from salt_server.app import Server
from salt_server.auth.tokens import grant_token
from salt_server.config import ServerConfig

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")

NEW_KEY = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes")
SERVER_NAME = "subjectAltName=DNS:localhost"
AUTHORITY = "basicConstraints=critical,CA:TRUE"


def create_certificate(directory, name, issuer=None, extensions=(), days=1):
    """Write NAME.crt and NAME.key with openssl's defaults. The common name of "tls" is localhost."""

    def run_openssl(*arguments):
        subprocess.run(["openssl", *arguments], cwd=directory, check=True, capture_output=True)

    request = ("req", *NEW_KEY, "-keyout", f"{name}.key", "-subj", f"/CN={'localhost' if name == 'tls' else name}")
    output = ("-days", str(days), "-out", f"{name}.crt")
    if issuer is None:
        run_openssl(*request, "-x509", *output, *(part for line in extensions for part in ("-addext", line)))
    else:
        (directory / "extensions").write_text("\n".join(extensions))
        run_openssl(*request, "-out", "request")
        signer = ("-CA", f"{issuer}.crt", "-CAkey", f"{issuer}.key", "-CAcreateserial")
        run_openssl("x509", "-req", "-in", "request", *signer, *output, *["-extfile", "extensions"] * bool(extensions))
    return (directory / f"{name}.crt").read_text()


@pytest.mark.parametrize(
    ("issuer", "extensions"),
    [("ca", [SERVER_NAME]), ("ca", []), ("intermediate", [SERVER_NAME]), (None, [SERVER_NAME])],
    ids=["default CA", "common name only", "intermediate CA", "self-signed"],
)
def test_certificate_that_grpc_accepts_works_over_quic(served_model, degraded_digits, tmp_path, issuer, extensions):
    chain = ""
    if issuer:
        create_certificate(tmp_path, "ca")
    if issuer == "intermediate":
        chain = create_certificate(tmp_path, "intermediate", "ca", [AUTHORITY])
    (tmp_path / "tls.crt").write_text(create_certificate(tmp_path, "tls", issuer, extensions) + chain)
    credentials = replace(grant_token(tmp_path, "camera"), server_name="localhost")
    with Server(served_model, ServerConfig("127.0.0.1:0", secure=True, state=tmp_path, datagram=True)) as server:
        (tmp_path / "camera.json").write_bytes(credentials.to_bytes())
        salt_client.login(str(server.address), tmp_path / "camera.json")
        with salt_client.connect(str(server.address), datagram=True) as model:
            assert salt_client.Predictor(model)(degraded_digits.test.images[0]).arrived == 1

        transport = GrpcTransport(str(server.address))
        other_authority = create_certificate(tmp_path, "other")
        for transport.credentials in (
            replace(credentials, server_name="other.example"),
            replace(credentials, authority=other_authority),
            Credentials(credentials.token, None, "localhost"),
        ):
            with pytest.raises(AccessError, match="certificate"):
                QuicTransport(transport, 1, 5)
        transport.close()


@pytest.mark.parametrize(
    ("issuer_extensions", "extensions", "days", "reason"),
    [
        ([], [SERVER_NAME], 1, "may not sign"),
        (["basicConstraints=CA:FALSE"], [SERVER_NAME], 1, "may not sign"),
        ([AUTHORITY, "keyUsage=digitalSignature"], [SERVER_NAME], 1, "may not sign"),
        ([AUTHORITY, "nameConstraints=permitted;DNS:example.com"], [SERVER_NAME], 1, "2.5.29.30"),
        ([AUTHORITY], [SERVER_NAME, "extendedKeyUsage=clientAuth"], 1, "excludes servers"),
        ([AUTHORITY], [SERVER_NAME, "1.2.3.4=critical,ASN1:NULL"], 1, "1.2.3.4"),
        ([AUTHORITY], ["subjectAltName=DNS:other"], 1, "does not name"),
        ([AUTHORITY], [SERVER_NAME], 0, "expired"),
    ],
)
def test_invalid_chain_from_a_private_authority_is_refused(tmp_path, issuer_extensions, extensions, days, reason):
    from cryptography.x509 import load_pem_x509_certificates

    from salt_client.transport.quic_trust import CertificateError, verify_server

    authority = create_certificate(tmp_path, "ca")
    issuer = create_certificate(tmp_path, "intermediate", "ca", issuer_extensions)
    chain = create_certificate(tmp_path, "tls", "intermediate", extensions, days) + issuer
    with pytest.raises(CertificateError, match=reason):
        verify_server(load_pem_x509_certificates(chain.encode()), "localhost", authority)
