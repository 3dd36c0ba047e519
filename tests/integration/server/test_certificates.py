"""An operator's certificates: which are accepted, and their renewal while the server runs."""

import datetime
import ssl
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from salt_client.transport.grpc import GrpcTransport
from salt_common.errors import AccessError, InputError
from salt_common.protocol.address import Address
from salt_common.protocol.generated import tail_pb2 as pb
from salt_server.app import Server
from salt_server.auth.tokens import grant_token
from salt_server.config import ServerConfig
from tests.support.commands import find_free_address
from tests.support.replicas import Replica
from tests.support.stalling import create_metadata

PEM = serialization.Encoding.PEM
DAY_SECONDS = 86400
HOST_NAME = "salt.example"
CA_KEY = ec.generate_private_key(ec.SECP256R1())
KEY_FACTORIES = {
    "P-256": lambda: ec.generate_private_key(ec.SECP256R1()),
    "P-384": lambda: ec.generate_private_key(ec.SECP384R1()),
    "P-521": lambda: ec.generate_private_key(ec.SECP521R1()),
    "Ed25519": ed25519.Ed25519PrivateKey.generate,
    "RSA-1024": lambda: rsa.generate_private_key(65537, 1024),
    "RSA-2048": lambda: rsa.generate_private_key(65537, 2048),
}


def create_certificate(name, key, validity_seconds):
    now = datetime.datetime.now(datetime.timezone.utc)
    start, end = (now + datetime.timedelta(seconds=seconds) for seconds in validity_seconds)
    issuer, subject = (x509.Name.from_rfc4514_string(f"CN={common_name}") for common_name in ("authority", name))
    return (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), start, end)
        .add_extension(x509.BasicConstraints(ca=name == "authority", path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
        .sign(CA_KEY, hashes.SHA256())
        .public_bytes(PEM)
    )


def write_certificates(
    directory, key_type="P-256", validity=(-DAY_SECONDS, DAY_SECONDS), ca_validity=(-DAY_SECONDS, DAY_SECONDS)
):
    key = KEY_FACTORIES[key_type]()
    key_pem = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (directory / "ca.crt").write_bytes(create_certificate("authority", CA_KEY, ca_validity))
    (directory / "tls.key").write_bytes(key_pem)
    (directory / "tls.crt").write_bytes(create_certificate(HOST_NAME, key, validity))


def start_server(served_model, state_directory, listen="127.0.0.1:0"):
    return Server(served_model, ServerConfig(listen, secure=True, state=state_directory))


def open_channel(address, credentials):
    options = [("grpc.ssl_target_name_override", HOST_NAME), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(credentials.authority.encode()), options)


def fetch_certificate(address):
    with suppress(OSError):  # a renewal resets the handshakes in progress
        return ssl.get_server_certificate(("127.0.0.1", Address.parse(address).port))


@pytest.mark.parametrize("key_type", ["P-384", "RSA-2048"])
def test_supported_key_type_works(served_model, tmp_path, key_type):
    write_certificates(tmp_path, key_type)
    with start_server(served_model, tmp_path) as server:
        transport = GrpcTransport(str(server.address), credentials=grant_token(tmp_path, "camera"))
        transport.close()
    assert transport.model_info.fingerprint == served_model.description.fingerprint


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"key_type": "Ed25519"}, "Ed25519"),
        ({"key_type": "P-521"}, "secp521r1"),
        ({"key_type": "RSA-1024"}, "RSA-1024"),
        ({"validity": (-2 * DAY_SECONDS, -DAY_SECONDS)}, r"tls\.crt expired on"),
        ({"validity": (DAY_SECONDS, 2 * DAY_SECONDS)}, r"tls\.crt is not valid until"),
        ({"ca_validity": (-2 * DAY_SECONDS, -DAY_SECONDS)}, r"ca\.crt expired on"),
    ],
)
def test_serve_and_grant_report_an_unusable_certificate(served_model, tmp_path, options, cause):
    write_certificates(tmp_path, **options)
    with pytest.raises(InputError, match=cause):
        start_server(served_model, tmp_path).close()
    with pytest.raises(InputError, match=cause):
        grant_token(tmp_path, "camera")


def test_client_reports_a_certificate_that_expired_while_served(served_model, tmp_path):
    write_certificates(tmp_path, validity=(-DAY_SECONDS, 4))
    expiry_time = time.monotonic() + 5
    credentials = grant_token(tmp_path, "camera")
    with start_server(served_model, tmp_path) as server:
        time.sleep(max(expiry_time - time.monotonic(), 0))
        with pytest.raises(AccessError, match="has expired"):
            GrpcTransport(str(server.address), credentials=credentials)


def test_unusable_renewal_is_ignored_and_the_port_is_not_shared(served_model, tmp_path, caplog):
    write_certificates(tmp_path)
    credentials = grant_token(tmp_path, "camera")
    with start_server(served_model, tmp_path) as server:
        with pytest.raises(InputError, match="Cannot listen"):
            start_server(served_model, tmp_path, str(server.address))
        write_certificates(tmp_path, "Ed25519")
        deadline = time.monotonic() + 10
        while "Ed25519" not in caplog.text:
            assert time.monotonic() < deadline
            GrpcTransport(str(server.address), credentials=credentials).close()
        GrpcTransport(str(server.address), credentials=credentials).close()


def test_renewal_during_handshakes_keeps_the_server_and_its_open_calls(model_directory, tmp_path):
    write_certificates(tmp_path)
    credentials = grant_token(tmp_path, "camera")
    finished = threading.Event()

    def renew_repeatedly():
        while not finished.wait(0.01):
            write_certificates(tmp_path)

    def send_when_finished():
        finished.wait()
        yield pb.DescribeRequest().SerializeToString()

    options = ("--model", model_directory, "--device", "cpu", "--secure", "--state", tmp_path)
    with Replica(find_free_address(), *options) as replica, ThreadPoolExecutor(1) as pool, ExitStack() as stack:
        stack.callback(finished.set)
        channel = stack.enter_context(open_channel(replica.address, credentials))
        describe = channel.stream_unary("/salt.v1.Tail/Describe")
        open_call = describe.future(send_when_finished(), metadata=create_metadata(credentials))
        HealthStub(channel).Check(HealthCheckRequest())
        status_counts = Counter()
        renewal = pool.submit(renew_repeatedly)
        for _ in range(10):
            with ExitStack() as channel_stack:
                channels = [channel_stack.enter_context(open_channel(replica.address, credentials)) for _ in range(64)]
                calls = [stub.Check.future(HealthCheckRequest(), timeout=3) for stub in map(HealthStub, channels)]
                status_counts.update(call.code() for call in calls)
                assert replica.process.is_alive()
        finished.set()
        renewal.result()
        assert status_counts[grpc.StatusCode.OK] > 0  # a renewal resets the handshakes in progress
        assert open_call.code() == grpc.StatusCode.OK

        deadline = time.monotonic() + 10
        while fetch_certificate(replica.address) != (tmp_path / "tls.crt").read_text():
            assert time.monotonic() < deadline
        replica.drain()
