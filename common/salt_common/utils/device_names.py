"""Parses the name of a compute device, for torch and for onnxruntime."""

import re

from salt_common.errors import InputError

_DEVICE_NAME = re.compile(r"(cpu|cuda|mps|xpu)(?::(0|[1-9][0-9]*))?")


def parse_device_name(name: str) -> tuple[str, int | None]:
    """Return the type and the index of a device such as "cuda:1". The index is None if `name` has none.

    Raises:
        InputError: `name` is not a device name.
    """
    match = _DEVICE_NAME.fullmatch(name)
    if not match:
        raise InputError(f"device must be cpu, cuda, cuda:N, mps or xpu, got {name!r}.")
    device_type, index = match.groups()
    return device_type, None if index is None else int(index)
