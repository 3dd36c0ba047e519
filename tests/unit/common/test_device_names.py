"""torch and onnxruntime accept the same device names."""

import pytest

from salt_common.errors import InputError
from salt_common.nn.devices import select_device
from salt_common.utils.device_names import parse_device_name


@pytest.mark.parametrize(
    ("name", "expected"), [("cpu", ("cpu", None)), ("cuda", ("cuda", None)), ("cuda:1", ("cuda", 1))]
)
def test_device_name_gives_type_and_index(name, expected):
    assert parse_device_name(name) == expected


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "meta"])
@pytest.mark.parametrize("parse", [parse_device_name, select_device])
def test_invalid_device_name_is_rejected(parse, name):
    with pytest.raises(InputError, match=f"device must be .* got '{name}'"):
        parse(name)
