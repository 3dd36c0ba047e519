"""Input past a limit is refused before the expensive step: reading a file, importing torch, or connecting."""

import os
import socket
import sys
import zipfile
from types import SimpleNamespace

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from salt_client.auditing.attribute_file import read_attributes
from salt_common.data.preprocessing import Preprocessing
from salt_common.errors import InputError
from salt_server.models.class_files import read_class_names
from tests.support.commands import ROOT, assert_short_error, run_command


def write_padded_image(path):
    pillow_heif.register_heif_opener()
    Image.new("RGB", (64, 64)).save(path)
    os.truncate(path, (256 << 20) + 1)
    return path


@pytest.mark.parametrize("name", ["a.webp", "a.avif", "a.heic"])
def test_buffered_image_file_over_the_byte_limit_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="256 MiB"):
        Preprocessing().resize_and_crop(write_padded_image(tmp_path / name))


def test_streamed_image_format_has_no_byte_limit(tmp_path):
    assert np.shape(Preprocessing().resize_and_crop(write_padded_image(tmp_path / "a.bmp"))) == (224, 224, 3)


@pytest.mark.parametrize(
    "read_file", [read_class_names, lambda path: read_attributes(path, SimpleNamespace(labels=[]))]
)
def test_text_file_over_the_byte_limit_is_refused(tmp_path, read_file):
    (tmp_path / "a.txt").write_bytes(b"a" * ((16 << 20) + 1))
    with pytest.raises(InputError, match="16 MiB"):
        read_file(tmp_path / "a.txt")


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ("eval --data digits --loss-rate 1", "must be in"),
        ("predict a.png --datagram --deadline 1001", "deadline must be in"),
    ],
)
def test_client_option_is_validated_before_connecting(arguments, expected_text):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        process = run_command("salt-client", *arguments.split(), "--server", f"127.0.0.1:{reserved.getsockname()[1]}")
    assert_short_error(process, expected_text)


@pytest.mark.parametrize(
    ("package", "arguments"),
    [
        ("salt_client", ["train"]),
        ("salt_client", ["eval"]),
        ("salt_client", ["latency"]),
        ("salt_client", ["audit", "--adapter", ROOT / "tests/golden/format-1/selection", "--out", "audit.html"]),
        ("salt_server", ["pretrain", "--out", "model"]),
    ],
)
def test_data_is_validated_before_torch_is_imported(tmp_path, package, arguments):
    with zipfile.ZipFile(tmp_path / "large.npz", "w") as archive:
        archive.writestr("x_train.npy", b"")
        archive.infolist()[0].file_size = (8 << 30) + 1
    code = f"import sys; sys.modules['torch'] = None; from {package}.cli import main; main()"
    process = run_command(sys.executable, "-c", code, *arguments, "--data", "large.npz", cwd=tmp_path)
    assert_short_error(process, "8 GiB")
