"""TLS and tokens: which calls the server accepts, and how the client reports a rejection."""

import json
import logging
import shutil
import subprocess
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import salt_client
from salt_client.transport.grpc import GrpcTransport
from salt_common.codecs.base import Codec
from salt_common.errors import AccessError, InputError
from salt_common.protocol import tensors
from salt_common.protocol.generated import tail_pb2 as pb
from salt_common.protocol.generated import tail_pb2_grpc as rpc
from salt_server.app import Server
from salt_server.auth.tokens import grant_token, revoke_token
from salt_server.config import ServerConfig
from tests.support.commands import BIN, assert_short_error, run_command, tls_channel, write_images

Status = grpc.StatusCode


@pytest.fixture
def state_directory(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def tls_address(served_model, state_directory):
    with Server(served_model, ServerConfig("127.0.0.1:0", secure=True, state=state_directory)) as server:
        yield str(server.address)


def collect_statuses(channel, headers=()):
    """Return the distinct status codes of all methods except the health check."""
    stub = rpc.TailStub(channel)
    statuses = {
        getattr(stub, method).future(getattr(pb, f"{method}Request")(), metadata=headers, timeout=20).code()
        for method in ("Describe", "FetchHead", "Forward", "Backward")
    }
    requests = iter([reflection_pb2.ServerReflectionRequest(list_services="")])
    call = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
        requests, metadata=headers, timeout=20
    )
    with suppress(grpc.RpcError):
        list(call)
    return statuses | {call.code()}


def create_headers(token):
    return [("authorization", f"Bearer {token}")]


@pytest.mark.parametrize(
    ("listen", "insecure", "expected"),
    [("0.0.0.0:1", False, True), ("[::]:1", True, False), ("localhost:1", False, False)],
)
def test_tls_is_the_default_off_loopback(listen, insecure, expected):
    assert ServerConfig(listen, insecure).uses_tls == expected


def test_client_off_loopback_requires_a_login_before_it_connects():
    with pytest.raises(AccessError, match=r"salt-server grant .* salt-client login --server server\.invalid:50051"):
        salt_client.connect("server.invalid:50051")


def test_server_accepts_only_a_valid_token_over_tls(tls_address, state_directory, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    credentials = grant_token(state_directory, "one")
    other_credentials = grant_token(state_directory, "two")
    with tls_channel(tls_address, credentials) as channel:
        assert collect_statuses(channel, create_headers(credentials.token)) == {Status.OK, Status.FAILED_PRECONDITION}
        revoke_token(state_directory, "one")
        invalid_tokens = ("", "two:guess", credentials.token, "one:" + other_credentials.token[4:])
        for headers in ((), *map(create_headers, invalid_tokens)):
            assert collect_statuses(channel, headers) == {Status.UNAUTHENTICATED}
        assert Status.OK in collect_statuses(channel, create_headers(other_credentials.token))
        assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
    with tls_channel(tls_address, grant_token(tmp_path / "elsewhere", "two")) as channel:
        assert collect_statuses(channel, create_headers(other_credentials.token)) == {Status.UNAVAILABLE}
    with grpc.insecure_channel(tls_address) as channel:
        assert collect_statuses(channel, create_headers(other_credentials.token)) == {Status.UNAVAILABLE}
    output = (
        caplog.text + str([vars(record) for record in caplog.records]) + (state_directory / "tokens.json").read_text()
    )
    assert "revoked" in output
    assert not any(token.partition(":")[2] in output for token in (credentials.token, other_credentials.token))
    assert {(state_directory / name).stat().st_mode & 0o777 for name in ("tls.key", "tokens.json")} == {0o600}


def test_client_reports_the_cause_of_each_access_error(tls_address, address, state_directory, tmp_path):
    credentials = grant_token(state_directory, "one")
    cases = [
        (tls_address, None, "may require TLS"),
        (tls_address, replace(credentials, token="one:guess"), "wrong or revoked"),
        (tls_address, grant_token(tmp_path / "elsewhere", "one"), "certificate"),
        (tls_address, replace(credentials, server_name="another"), "certificate"),
        (address, credentials, "plain text"),
    ]
    for server_address, case_credentials, cause in cases:
        with pytest.raises(AccessError, match=cause):
            GrpcTransport(server_address, credentials=case_credentials)


def test_corrupt_token_store_rejects_every_token(tls_address, state_directory):
    credentials = grant_token(state_directory, "one")
    (state_directory / "tokens.json").write_text("{")
    with pytest.raises(AccessError):
        GrpcTransport(tls_address, credentials=credentials)
    with pytest.raises(InputError, match="JSON"):
        grant_token(state_directory, "two")


def test_plaintext_loopback_server_requires_a_token_on_a_proxied_call(served_model, state_directory):
    proxy_headers = [("x-forwarded-for", "192.0.2.1")]
    with (
        Server(served_model, ServerConfig("127.0.0.1:0", state=state_directory)) as server,
        grpc.insecure_channel(str(server.address)) as channel,
    ):
        assert Status.OK in collect_statuses(channel)
        assert collect_statuses(channel, proxy_headers) == {Status.UNAUTHENTICATED}
        assert Status.OK in collect_statuses(
            channel, proxy_headers + create_headers(grant_token(state_directory, "one").token)
        )


def test_operator_certificate_is_loaded_without_a_restart(tls_address, state_directory, tmp_path):
    old_credentials = grant_token(state_directory, "one")
    request_command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    signing_options = "-CA ca.crt -CAkey ca.key"
    for command in (
        f"{request_command} -subj /CN=authority -keyout ca.key -out ca.crt",
        f"{request_command} -subj /CN=server -addext subjectAltName=DNS:salt.example {signing_options} "
        "-keyout tls.key -out tls.crt",
    ):
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    shutil.copy(tmp_path / "tls.key", state_directory)
    GrpcTransport(tls_address, credentials=old_credentials).close()
    for name in ("tls.crt", "ca.crt"):
        shutil.copy(tmp_path / name, state_directory)
    new_credentials = grant_token(state_directory, "two")
    assert new_credentials.server_name == "salt.example"
    GrpcTransport(tls_address, credentials=new_credentials).close()
    with pytest.raises(AccessError, match="certificate"):
        GrpcTransport(tls_address, credentials=old_credentials)


def test_client_cannot_use_the_graph_id_of_another_client(tls_address, state_directory, served_model):
    credentials = grant_token(state_directory, "one")
    other_credentials = grant_token(state_directory, "two")
    fingerprint = served_model.description.fingerprint
    with tls_channel(tls_address, credentials) as channel:
        stub = rpc.TailStub(channel)
        features = tensors.pack(np.ones((1, 32, 8, 8), np.float32), Codec())
        forward_request = pb.ForwardRequest(fingerprint=fingerprint, features=features, keep_graph=True)
        graph_id = stub.Forward(forward_request, metadata=create_headers(credentials.token)).graph_id
        request = pb.BackwardRequest(
            fingerprint=fingerprint, graph_id=graph_id, labels={"values": [0]}, gradient_codec=features.codec
        )
        with pytest.raises(grpc.RpcError) as raised:
            stub.Backward(request, metadata=create_headers(other_credentials.token))
        assert raised.value.code() == Status.NOT_FOUND
        assert stub.Backward(request, metadata=create_headers(credentials.token)).gradient.shape == features.shape


def test_grant_login_and_revoke_as_commands(tls_address, state_directory, tmp_path):
    credentials_path = tmp_path / "device.json"
    with credentials_path.open("w") as output:
        subprocess.run([BIN / "salt-server", "grant", "cam-1", "--state", state_directory], stdout=output, check=True)
    assert credentials_path.stat().st_mode & 0o777 == 0o600
    assert_short_error(run_command("salt-server", "grant", "cam-1", "--state", state_directory), "--replace")
    credentials_path.write_text(credentials_path.read_text(), encoding="utf-16")  # as PowerShell's > saves it
    stored_path = json.loads(
        run_command("salt-client", "login", "--server", tls_address, credentials_path, "--json").stdout
    )["credentials"]
    assert Path(stored_path).stat().st_mode & 0o777 == 0o600

    write_images(tmp_path / "images", [np.zeros((8, 8), np.uint8)])
    assert run_command("salt-client", "predict", "--server", tls_address, tmp_path / "images").returncode == 0
    assert run_command("salt-server", "revoke", "cam-1", "--state", state_directory).returncode == 0
    assert_short_error(
        run_command("salt-client", "predict", "--server", tls_address, tmp_path / "images"),
        "revoked",
        "salt-server grant",
    )
    Path(stored_path).unlink()
