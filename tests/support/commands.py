"""Runs the commands as real processes, and creates small inputs."""

import json
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import grpc
import numpy as np
from PIL import Image

from tests.support.forking import ForkedCommand, run_forked

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]


def run_command(program, *arguments, **options):
    """Run a command to its end. It is forked, unless an option other than `cwd` and `env` needs `subprocess.run`."""
    if program in ("salt-client", "salt-server") and options.keys() <= {"cwd", "env"}:
        return run_forked(program, arguments, timeout=200, **options)
    return subprocess.run(
        [BIN / program, *map(str, arguments)], capture_output=True, text=True, timeout=200, check=False, **options
    )


def run_json(*arguments, **options):
    process = run_command("salt-client", *arguments, "--json", **options)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def assert_short_error(process, *words):
    message = process.stderr[process.stderr.index("Error: ") :]
    assert process.returncode != 0
    assert "Traceback" not in process.stderr
    assert len(message.splitlines()) <= 2
    for word in words:
        assert word in message


@contextmanager
def start_server_process(*arguments, listen="127.0.0.1:0", **options):
    """Yield the process of `salt-server serve` once it is ready, with its `address` as an attribute."""
    arguments = ["serve", "--listen", listen, *arguments]
    with ForkedCommand("salt-server", arguments, stdout=subprocess.PIPE, **options) as process:
        line = process.stdout.readline()
        assert "ready on" in line
        process.address = line.split()[-1]
        yield process


def wait_until(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def find_free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def tls_channel(address, credentials):
    channel_credentials = grpc.ssl_channel_credentials(credentials.authority.encode())
    return grpc.secure_channel(
        address, channel_credentials, [("grpc.ssl_target_name_override", credentials.server_name)]
    )


def write_images(directory, images):
    directory.mkdir(parents=True, exist_ok=True)
    for index, pixels in enumerate(images):
        Image.fromarray(pixels).save(directory / f"{index}.png")


def create_noise_images(count, seed, side=12):
    return np.random.default_rng(seed).integers(0, 256, (count, side, side, 3), dtype=np.uint8)
