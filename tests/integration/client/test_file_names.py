"""Special files, and file names that a terminal could misread."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import salt_client
from tests.support.commands import assert_short_error, create_noise_images, write_images
from tests.support.forking import run_forked

TIMEOUT_SECONDS = 60


def run_command(program, *arguments, cwd):
    return run_forked(program, arguments, TIMEOUT_SECONDS, cwd=cwd)


def test_predict_skips_fifo_and_link_to_parent(address, tmp_path):
    write_images(tmp_path / "images", create_noise_images(1, 0))
    write_images(tmp_path / "unrelated", create_noise_images(1, 1))
    os.mkfifo(tmp_path / "images/b.jpg")
    (tmp_path / "images/up").symlink_to("..")
    process = run_command("salt-client", "predict", "--server", address, "images", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert [line.partition(":")[0] for line in process.stdout.splitlines()] == ["images/0.png"]
    assert "b.jpg" in process.stderr


@pytest.mark.parametrize(
    "command",
    [
        "salt-client predict --server {address} b.jpg",
        "salt-client eval --server {address} --data b.jpg",
        "salt-client login --server {address} b.jpg",
        "salt-server serve --listen 127.0.0.1:0 --model timm/resnet18 --weights b.jpg",
        "salt-server serve --listen 127.0.0.1:0 --class-names b.jpg",
    ],
)
def test_fifo_argument_is_rejected(address, tmp_path, command):
    os.mkfifo(tmp_path / "b.jpg")
    process = run_command(*command.format(address=address).split(), cwd=tmp_path)
    assert_short_error(process)
    assert "b.jpg" in process.stderr
    assert "regular file" in process.stderr


def test_image_is_read_from_an_inherited_pipe(model, tmp_path):
    write_images(tmp_path, create_noise_images(1, 0))
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(write_descriptor, "wb") as writer:
        writer.write((tmp_path / "0.png").read_bytes())
    with os.fdopen(read_descriptor, "rb"):
        predictor = salt_client.Predictor(model)
        assert predictor(Path(f"/dev/fd/{read_descriptor}")).probability == predictor(tmp_path / "0.png").probability


def test_newline_in_file_name_cannot_forge_a_line(address, tmp_path):
    write_images(tmp_path, create_noise_images(1, 0))
    (tmp_path / "0.png").rename(tmp_path / "a.png: 7 (99.9%)\nforged.png")
    (tmp_path / "damaged.\nforged.png").write_bytes(b"not an image")
    process = run_command("salt-client", "predict", "--server", address, ".", cwd=tmp_path)
    assert len(process.stdout.splitlines()) == 1
    assert process.stdout.startswith(r"a.png: 7 (99.9%)\nforged.png: ")
    assert r"damaged.\nforged.png" in process.stderr


def test_name_outside_the_output_encoding_is_escaped(address, tmp_path):
    write_images(tmp_path, create_noise_images(1, 0))
    (tmp_path / "0.png").rename(tmp_path / "猫é.png")
    command = [sys.executable, "-m", "salt_client", "predict", "--server", address, "--device", "cpu", "."]
    environment = os.environ | {"PYTHONIOENCODING": "latin-1"}
    process = subprocess.run(command, capture_output=True, cwd=tmp_path, env=environment, timeout=TIMEOUT_SECONDS)
    assert process.returncode == 0, process.stderr
    assert process.stdout.startswith(b"\\u732b\xe9.png: ")
