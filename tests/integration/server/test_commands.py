"""Commands that must fail without changing anything."""

import json
import os
import subprocess

import pytest

from salt_server.auth.tokens import TokenAuthenticator, grant_token
from tests.support.commands import BIN, assert_short_error, find_free_address, run_command


@pytest.mark.parametrize(
    ("program", "arguments", "option"),
    [
        ("salt-server", "serve --model first --model second", "--model"),
        ("salt-server", "splits --bandwidth=1 --model first --bandwidth 2", "--bandwidth"),
        ("salt-client", "predict --server first missing.png --server second", "--server"),
    ],
)
def test_repeated_option_is_an_error(program, arguments, option):
    assert_short_error(run_command(program, *arguments.split()), f"{option} takes one value", "2 times")


def test_repeated_flag_is_accepted(tmp_path):
    process = run_command("salt-server", "grant", "camera", "--replace", "--replace", "--state", tmp_path)
    assert TokenAuthenticator(tmp_path).verify_token(json.loads(process.stdout)["token"]) == "camera"


@pytest.mark.parametrize("redirection", ["> /dev/full", ">&-"])
def test_grant_keeps_the_old_token_if_stdout_fails(tmp_path, redirection):
    old_credentials = grant_token(tmp_path, "camera")
    command = ["sh", "-c", f'"$0" grant camera --replace --state "$1" {redirection}', BIN / "salt-server", tmp_path]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert TokenAuthenticator(tmp_path).verify_token(old_credentials.token) == "camera"
    assert_short_error(process, "stdout", "token was granted or replaced")


@pytest.mark.parametrize("damage", ["truncated", "missing line", "swapped case"])
def test_login_keeps_stored_credentials_if_the_certificate_is_damaged(tmp_path, damage):
    path = tmp_path / "camera.json"
    path.write_bytes(grant_token(tmp_path, "camera").to_bytes())
    arguments = ("login", "--server", find_free_address(), path, "--json")
    stored_path = tmp_path / json.loads(run_command("salt-client", *arguments).stdout)["credentials"]
    expected = stored_path.read_bytes()

    document = json.loads(expected)
    lines = document["authority"].splitlines()
    damaged_lines = {
        "truncated": lines[:4],
        "missing line": lines[:3] + lines[4:],
        "swapped case": [*lines[:-3], lines[-3].swapcase(), *lines[-2:]],
    }
    path.write_text(json.dumps(document | {"authority": "\n".join(damaged_lines[damage])}))
    process = run_command("salt-client", *arguments)
    actual = stored_path.read_bytes()
    stored_path.unlink()
    assert actual == expected
    assert_short_error(process, "camera.json", "damaged")


def test_certificate_that_is_a_fifo_is_rejected(tmp_path):
    os.mkfifo(tmp_path / "tls.crt")
    assert_short_error(run_command("salt-server", "grant", "camera", "--state", tmp_path), "tls.crt")


def test_grant_uses_the_common_name_and_rejects_a_mismatched_key(tmp_path):
    def create_key_pair(certificate_name):
        command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=myhost -keyout tls.key"
        subprocess.run([*command.split(), "-out", certificate_name], cwd=tmp_path, check=True, capture_output=True)

    create_key_pair("tls.crt")
    assert grant_token(tmp_path, "first").server_name == "myhost"
    create_key_pair("other.crt")
    assert_short_error(run_command("salt-server", "grant", "second", "--state", tmp_path), "does not belong")


@pytest.mark.parametrize(
    ("command", "option"), [("serve", "--class-names"), ("serve", "--preprocessing"), ("splits", "--preprocessing")]
)
def test_oversized_override_file_is_rejected_before_the_model_is_loaded(tmp_path, command, option):
    path = tmp_path / "oversized"
    path.touch()
    os.truncate(path, (16 << 20) + 1)
    environment = os.environ | {"SALT_LISTEN": "127.0.0.1:0"}
    process = run_command("salt-server", command, "--model", "missing", option, path, env=environment)
    assert_short_error(process, str(path))
