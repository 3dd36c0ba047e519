"""Properties of the parsers of credentials files and the token store."""

import json
import string
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from salt_common.errors import InputError
from salt_common.protocol.credentials import Credentials
from salt_server.auth.tokens import TokenAuthenticator, revoke_token
from tests.support.commands import ROOT

GOLDEN = ROOT / "tests" / "golden" / "format-1"
CREDENTIALS_BYTES = (GOLDEN / "credentials.json").read_bytes()
CREDENTIALS = json.loads(CREDENTIALS_BYTES)
TOKEN_STORE_BYTES = (GOLDEN / "state" / "tokens.json").read_bytes()
CLIENT_ID = "test-device"
DIGEST = json.loads(TOKEN_STORE_BYTES)["devices"][CLIENT_ID]

TEXT = st.text(st.characters(), max_size=20)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(TEXT, children, max_size=3),
    max_leaves=4,
)


def mutate_bytes(content):
    """Return a strategy that replaces a slice of `content` with arbitrary bytes."""
    return st.builds(
        lambda start, length, inserted: content[:start] + inserted + content[start + length :],
        st.integers(0, len(content)),
        st.integers(0, 4) | st.just(len(content)),
        st.binary(max_size=4),
    )


def mutate_fields(document):
    """Return a strategy that replaces one field of `document` with an arbitrary JSON value."""
    return st.builds(
        lambda key, value: json.dumps(document | {key: value}).encode(), st.sampled_from(list(document)), JSON_VALUES
    )


def parse_credentials(content):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(content)
        return Credentials.read(Path(file.name))


@given(
    token=st.text(st.characters(min_codepoint=33, max_codepoint=126), min_size=1, max_size=120),
    authority=st.sampled_from([None, CREDENTIALS["authority"], "# Zürich\n" + 2 * CREDENTIALS["authority"]]),
    server_name=st.none() | st.text(string.ascii_letters + string.digits + ".-", min_size=1, max_size=60),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_valid_credentials_round_trip(token, authority, server_name, encoding):
    expected = Credentials(token, authority, server_name)
    assert parse_credentials(expected.to_bytes().decode().encode(encoding)) == expected


@given(mutate_bytes(CREDENTIALS_BYTES) | mutate_fields(CREDENTIALS))
def test_corrupted_credentials_are_rejected_or_usable(content):
    try:
        credentials = parse_credentials(content)
    except InputError as error:
        assert len(str(error).splitlines()) <= 2
        assert CREDENTIALS["token"] not in str(error)
        return
    assert credentials.token == json.loads(content)["token"]
    for header_value in (credentials.token, credentials.server_name or "host"):
        assert header_value.isascii()
        assert header_value.isprintable()
    assert credentials.authority is None or b"-----BEGIN CERTIFICATE-----" in credentials.authority.encode()


@given(st.integers(1, len(CREDENTIALS["authority"].splitlines()) - 3), st.integers(0, 63), st.integers(1, 63))
def test_any_changed_character_of_the_pinned_certificate_is_rejected(line_index, column, offset):
    alphabet = string.ascii_letters + string.digits + "+/"
    lines = [list(line) for line in CREDENTIALS["authority"].splitlines(keepends=True)]
    lines[line_index][column] = alphabet[(alphabet.index(lines[line_index][column]) + offset) % 64]
    authority = "".join(map("".join, lines))
    with pytest.raises(InputError, match=r"certificate .* is damaged"):
        parse_credentials(json.dumps(CREDENTIALS | {"authority": authority}).encode())


@given(
    mutate_bytes(TOKEN_STORE_BYTES)
    | mutate_fields(json.loads(TOKEN_STORE_BYTES))
    | st.builds(lambda value: json.dumps({"format": 1, "devices": {CLIENT_ID: value}}).encode(), JSON_VALUES)
)
def test_corrupted_token_store_accepts_only_an_intact_entry(content):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "tokens.json")
        path.write_bytes(content)
        try:
            tokens = TokenAuthenticator(path.parent)
        except InputError:
            with pytest.raises(InputError):
                revoke_token(path.parent, CLIENT_ID)
            assert path.read_bytes() == content
            return
        is_intact = json.loads(content)["devices"].get(CLIENT_ID) == DIGEST
        assert tokens.verify_token(CREDENTIALS["token"]) == (CLIENT_ID if is_intact else None)
        assert tokens.verify_token(f"{CLIENT_ID}:guess") is None


@given(TEXT, st.integers(0, len(CREDENTIALS["token"])))
def test_only_the_granted_token_is_valid(suffix, prefix_length):
    tokens = TokenAuthenticator(GOLDEN / "state")
    token = CREDENTIALS["token"][:prefix_length] + suffix
    assert tokens.verify_token(CREDENTIALS["token"]) == CLIENT_ID
    assert tokens.verify_token(token) == (CLIENT_ID if token == CREDENTIALS["token"] else None)
