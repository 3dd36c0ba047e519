"""Out-of-range settings, through the Python API and through the commands."""

import json
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.limits.files import GIB, write_npz
from benchmarks.limits.measurement import Case
from benchmarks.processes import build_module_command
from salt_client import Channel, Codec, Recipe
from salt_common.channel.interleaving import compute_packet_count
from salt_common.data.preprocessing import Preprocessing

_OVER_MILLION = (1_000_001, 1e300)
_RECIPE_NUMBERS = ("decorrelation", "label_epsilon", "temperature", "learning_rate", "weight_decay")


class CommandError(Exception):
    """A command exited with a non-zero status and no traceback."""


def create_setting_case(settings_type: Callable[..., object], field: str, values: tuple[Any, ...]) -> Case:
    pattern = f"InputError.*{field.removesuffix('_fraction')}"
    return Case(field, values, lambda value: {field: value}, lambda fields: settings_type(**fields), pattern)


def build_command(template: str, address: str, value: Any) -> list[str]:
    """`template` has the program and its arguments, with {} for `value`. --preprocessing and --data get a file."""
    if "--preprocessing" in template:
        Path("input.json").write_text(json.dumps(value))
        value = "input.json"
    if "--data {}" in template:
        value = write_npz(value)
    program, command, *arguments = template.format(value).split()
    address_option = ["--server", address] if program == "salt-client" else []
    return build_module_command(program.replace("-", "_"), command, *arguments, *address_option)


def run_command(command: list[str]) -> None:
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        raise (RuntimeError if "Traceback" in process.stderr else CommandError)(process.stderr)


def create_command_cases(address: str) -> list[Case]:
    """Each is timed from the start of the interpreter. No server listens on `address`."""
    return [
        Case(template, (value,), partial(build_command, template, address), run_command, f"CommandError.*{pattern}")
        for template, value, pattern in (
            ("salt-client train --noise {}", 1_000_001, "noise"),
            ("salt-client train --loss-rate {}", 1, "rate"),
            ("salt-client train --burst {}", 1001, "burst"),
            ("salt-client train --decorrelate {}", 1_000_001, "decorrelation must"),
            ("salt-client train --label-epsilon {}", 1_000_001, "label_epsilon must"),
            ("salt-client train --seed {}", 2**32, "less than"),
            ("salt-client train --retry-timeout {}", 2e9, "retry_timeout must"),
            ("salt-client train --pace {}", 100_001, "pace"),
            ("salt-client eval --data digits --loss-rate {}", 1, "rate"),
            ("salt-client predict a.png --datagram --deadline {}", 1001, "deadline"),
            ("salt-client train --data {}", 8 * GIB + 1, "8 GiB"),
            ("salt-client eval --data {}", 8 * GIB + 1, "8 GiB"),
            ("salt-server pretrain --out model --data {}", 8 * GIB + 1, "8 GiB"),
            ("salt-client latency --steps {}", 10_001, "less than"),
            ("salt-server serve --listen 127.0.0.1:0 --workers {}", 257, "less than"),
            ("salt-server serve --listen 127.0.0.1:0 --rate {}", 2e9, "less than"),
            ("salt-server serve --listen 127.0.0.1:0 --preprocessing {}", {"input_size": [3, 2049, 8]}, "2048"),
            ("salt-server splits --preprocessing {}", {"crop": 2.01}, "crop"),
            ("salt-server pretrain --data digits --out model --withhold {}", 0.91, "less than"),
            ("salt-server grant --state state {}", "a" * 65, "up to 64"),
        )
    ]


SETTING_CASES = [
    create_setting_case(Recipe, "depth", (17, 10**9)),
    create_setting_case(Recipe, "width", (4097, 10**9)),
    create_setting_case(Recipe, "pipeline_depth", (65, 10**9)),
    *(create_setting_case(Recipe, field, _OVER_MILLION) for field in _RECIPE_NUMBERS),
    create_setting_case(Channel, "noise", _OVER_MILLION),
    create_setting_case(Channel, "loss_rate", (1, 1e300)),
    create_setting_case(Channel, "burst", (1001, 1e300)),
    create_setting_case(Codec, "coarseness", (16.01, 1e300)),
    create_setting_case(Preprocessing, "input_size", ((3, 2049, 8), (3, 10**9, 10**9))),
    create_setting_case(Preprocessing, "crop_fraction", (0.24, 2.01, 1e-9)),
    Case("packets", (276_481, 10**12), int, partial(compute_packet_count, bits_per_element=32), "LimitError.*packets"),
]
