import pytest

from salt_common.errors import InputError
from salt_common.protocol.address import Address


@pytest.mark.parametrize(
    ("text", "is_loopback"),
    [("localhost:1", True), ("127.0.0.9:1", True), ("[::1]:1", True), ("0.0.0.0:1", False), ("127.0.0.1.x:1", False)],
)
def test_address_round_trips_and_detects_loopback(text, is_loopback):
    address = Address.parse(text)
    assert address.is_loopback == is_loopback
    assert str(address) == text


@pytest.mark.parametrize("text", ["", "host", "host:99999", "http://host:1", "a@host:1", "::1:5"])
def test_invalid_address_is_rejected(text):
    with pytest.raises(InputError, match="HOST:PORT"):
        Address.parse(text)
