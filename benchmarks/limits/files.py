"""Images, data sets and stored files. Large ones are patched headers or sparse files."""

import io
import json
import os
import shutil
import struct
import zipfile
import zlib
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import Image

from benchmarks.limits.measurement import Case
from salt_client import load_adapter
from salt_client.training.checkpoint_file import read_checkpoint
from salt_common.data.loading import load_dataset
from salt_common.data.preprocessing import Preprocessing
from salt_common.protocol.credentials import Credentials
from salt_common.utils.outputs import lock_output
from salt_server.models.class_files import read_class_names

MIB = 1 << 20
GIB = 1 << 30
_ADAPTER_DIRECTORY = Path(__file__).resolve().parents[2] / "tests/golden/format-1/export"


def write_input(content: bytes, size: int | None = None, name: str = "input") -> Path:
    """Write `content`, and extend it sparsely to `size` bytes."""
    Path(name).write_bytes(content)
    os.truncate(name, size or len(content))
    return Path(name)


def encode_image(image_format: str, **options: object) -> bytearray:
    pillow_heif.register_heif_opener()
    buffer = io.BytesIO()
    Image.new("RGB", (64, 64)).save(buffer, image_format, **options)
    return bytearray(buffer.getvalue())


def write_image(image_format: str, size: tuple[int, int], bit_depth: int = 8, **options: object) -> Path:
    """Write a small image whose header declares `size`."""
    content = encode_image(image_format, **options)
    width, height = size
    marker, offset, layout, values = {
        "JPEG": (b"\xff\xc2" if options else b"\xff\xc0", 5, ">HH", (height, width)),
        "PNG": (b"IHDR", 4, ">IIB", (width, height, bit_depth)),
        "WEBP": (b"\x9d\x01\x2a", 3, "<HH", size),
        "AVIF": (b"ispe", 8, ">II", size),
        "HEIF": (b"ispe", 8, ">II", size),
        "TIFF": (b"\x00\x01\x04\x00", 8, "<IHHII", (width, 257, 4, 1, height)),  # ImageWidth, then ImageLength
        "BMP": (b"BM", 18, "<II", size),
        "GIF": (b"GIF", 6, "<HH", size),
        "PPM": (b"P6", 3, "20s", (f"{width} {height} 255\n".encode(),)),
        "JPEG2000": (b"ihdr", 4, ">II", (height, width)),
    }[image_format]
    struct.pack_into(layout, content, content.index(marker) + offset, *values)
    if image_format == "PNG":
        struct.pack_into(">I", content, 29, zlib.crc32(content[12:29]))
    return write_input(content)


def write_padded_image(image_format: str, size: int) -> Path:
    return write_input(encode_image(image_format), size)


def write_npz(unpacked_size: int) -> Path:
    with zipfile.ZipFile("input.npz", "w") as archive:
        archive.writestr("x_train.npy", b"")
        archive.infolist()[0].file_size = unpacked_size  # for the central directory
    return Path("input.npz")


def write_classes(class_count: int) -> Path:
    np.savez("input.npz", x_train=np.zeros((8, 4, 4, 3), np.uint8), y_train=np.arange(8) % class_count)
    return Path("input.npz")


def write_adapter(name: str, size: int) -> Path:
    directory = shutil.copytree(_ADAPTER_DIRECTORY, Path("adapter"))
    os.truncate(directory / name, size)
    return directory


def write_credentials(key: str, length: int) -> Path:
    return write_input(json.dumps({"format": 1, "token": "a", key: "a" * length}).encode())


def write_checkpoint_header(size: int) -> Path:
    return write_input(size.to_bytes(8, "little"), 8 + size)


def lock_repeatedly(run_count: int) -> None:
    with ExitStack() as locks:
        for _ in range(run_count):
            locks.enter_context(lock_output(Path("adapter")))


_decode = Preprocessing().resize_and_crop
_OVER_128_MP = (12_801, 10_000)
_OVER_65_MP = (6501, 10_000)
_LARGEST_JPEG = (65_500, 65_500)
_IMAGE_SIZES = {
    **dict.fromkeys(("JPEG", "PNG", "TIFF", "BMP", "GIF", "PPM"), (_OVER_128_MP, _LARGEST_JPEG)),
    **dict.fromkeys(("WEBP", "AVIF", "HEIF"), (_OVER_65_MP, (16_383, 16_383))),
    "JPEG2000": ((3201, 10_000), _LARGEST_JPEG),
}
_PIXEL_ERROR = "InputError.*megapixels"
_BUFFERED_SIZES = (_OVER_65_MP, _LARGEST_JPEG)

# fmt: off
DATA_CASES = [
    *(Case(f"{name} pixels", sizes, partial(write_image, name), _decode, _PIXEL_ERROR)
      for name, sizes in _IMAGE_SIZES.items()),
    Case("progressive JPEG", _BUFFERED_SIZES, partial(write_image, "JPEG", progressive=True), _decode, _PIXEL_ERROR),
    Case("16-bit PNG", _BUFFERED_SIZES, partial(write_image, "PNG", bit_depth=16), _decode, _PIXEL_ERROR),
    Case("image side", ((65_536, 1), (1, 10**8)), partial(write_image, "PNG"), _decode, "InputError.*a side"),
    *(Case(f"{name} bytes", (256 * MIB + 1, 3 * GIB), partial(write_padded_image, name), _decode, "InputError.*256 MiB")
      for name in ("WEBP", "AVIF", "HEIF")),
    Case("npz bytes", (8 * GIB + 1, 1 << 50), write_npz, load_dataset, "LimitError.*8 GiB"),
]

STORED_FILE_CASES = [
    Case("JSON bytes", (16 * MIB + 1, 64 * GIB), partial(write_adapter, "adapter.json"), load_adapter,
         "InputError.*16"),
    Case("JSON values", (500_001, 5_000_000), lambda count: write_input(b'{"a":[' + b"[]," * count + b"0]}"),
         Credentials.read, "InputError.*500,000"),
    Case("JSON depth", (200_000,), lambda depth: write_input(b'{"a":' + b"[" * depth + b"]" * depth + b"}"),
         Credentials.read, "InputError.*(recursion|[Ss]tack|nest)"),
    *(Case(f"{name} bytes", (GIB + 1, 64 * GIB), partial(write_adapter, name), load_adapter, "InputError.*limit")
      for name in ("adapter.safetensors", "head.onnx")),
    Case("checkpoint bytes", (8 * GIB + 1, 64 * GIB), partial(write_input, b""), read_checkpoint, "InputError.*limit"),
    Case("checkpoint header bytes", (16 * MIB + 1, 7 * GIB), write_checkpoint_header, read_checkpoint,
         "InputError.*header.*limit"),
    Case("class names bytes", (16 * MIB + 1, 3 * GIB), partial(write_input, b""), read_class_names,
         "InputError.*16 MiB"),
    Case("runs with one output", (2,), int, lock_repeatedly, "OutputLockedError"),
    Case("token length", (1025, 15 * MIB), partial(write_credentials, "token"), Credentials.read, "InputError.*token"),
    Case("server name length", (254, 15 * MIB), partial(write_credentials, "server_name"), Credentials.read,
         "InputError.*server_name"),
]
# fmt: on
