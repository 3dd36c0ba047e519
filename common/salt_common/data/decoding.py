"""Decodes an image in any supported encoding, and reads it as upright 8-bit sRGB."""

import io
import math
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from salt_common.data.archive import ArchiveMember
from salt_common.data.color_profiles import convert_to_srgb
from salt_common.data.image_files import ImageSource
from salt_common.errors import InputError, summarize_error
from salt_common.utils.input_files import is_special_file, reject_special_file

MAX_PIXELS = 128_000_000
MAX_IMAGE_SIDE = 65_535
# The decoders of these encodings hold several copies of the image. The limits keep their peak memory under 1 GB.
MAX_BUFFERED_PIXELS = 65_000_000
MAX_JPEG2000_PIXELS = 32_000_000
MAX_BUFFERED_FILE_BYTES = 256 << 20

# Listed explicitly, because Pillow's full list includes formats that it opens by running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "PPM", "JPEG2000")
_HIGH_DEPTH_FORMATS = ("PNG", "TIFF", "PPM", "JPEG2000")
_COLOR_16_RAW_MODE = re.compile(r"RGB[AX]?;16[BLN]")
_OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_HOT_PIXEL_FRACTION = 0.001
_STRIP_PIXELS = 1 << 21
_LARGE_IMAGE_PIXELS = 13_000_000  # above this, an image is decoded alone and converted in strips
_LARGE_BLOCK_BYTES = 64 << 20  # above glibc's largest mmap threshold
_large_image_lock = threading.Lock()


class DecodedImage:
    """A loaded image that is rotated and converted in strips of rows, so that a large one is never copied whole.

    Attributes:
        width, height: The size after EXIF rotation.
        sample_type: "uint16", "int32" or "float32", or None for 8 bits or fewer.
    """

    def __init__(self, image: Image.Image, low_bytes: Image.Image | None = None, *, apply_profile: bool = True) -> None:
        image.load()
        self._profile = image.info.get("icc_profile") if apply_profile else None
        self._image = image
        self._low_bytes = low_bytes
        self._orientation = _read_orientation(image)
        self.width, self.height = image.size[::-1] if self._orientation >= 5 else image.size
        self.sample_type = _get_gray_sample_type(image) if low_bytes is None else "uint16"

    def split_rows(self, top: int, bottom: int, multiple: int = 1) -> list[tuple[int, int]]:
        """Divide the rows [top, bottom) into strips. Each but the last has a multiple of `multiple` rows."""
        if self.width * self.height <= _LARGE_IMAGE_PIXELS:
            return [(top, bottom)]
        row_count = max(_STRIP_PIXELS // (self.width * multiple), 1) * multiple
        return [(start, min(start + row_count, bottom)) for start in range(top, bottom, row_count)]

    def read_rgb(self, top: int, bottom: int, white_level: float) -> Image.Image:
        """Return the upright rows [top, bottom) as sRGB. A high-depth sample of `white_level` becomes 255."""
        strip = self._crop_upright(self._image, top, bottom)
        if self.sample_type:
            samples = self._read_samples(top, bottom)
            with np.errstate(over="ignore"):
                scaled = np.nan_to_num(samples * np.float32(255 / white_level))
            pixels = np.rint(scaled.clip(0, 255)).astype(np.uint8)
            if strip.mode == "RGBA":
                pixels = np.dstack([pixels, np.asarray(strip.getchannel("A"))])
            elif "transparency" in strip.info:
                is_transparent = samples == strip.info["transparency"]
                pixels[is_transparent.all(axis=2) if samples.ndim == 3 else is_transparent] = 255
            strip = Image.fromarray(pixels)
        if strip.has_transparency_data:  # the color of a transparent pixel is arbitrary
            rgba = strip.convert("RGBA")
            background = Image.new("RGB", strip.size, "white")
            background.paste(convert_to_srgb(strip if strip.mode == "LA" else rgba, self._profile), mask=rgba)
            return background
        return convert_to_srgb(strip, self._profile)

    def compute_max_sample(self) -> float:
        """Return the largest finite sample of a high-depth image, or 0 if none is positive."""
        strips = (self._read_samples(top, bottom) for top, bottom in self.split_rows(0, self.height))
        return max(float(samples.max(initial=0, where=np.isfinite(samples))) for samples in strips)

    def compute_peak_sample(self) -> float:
        """Return the largest sample, ignoring hot pixels: up to 0.1% that are over twice as bright as the rest."""
        peaks = []
        for top, bottom in self.split_rows(0, self.height):
            samples = np.nan_to_num(self._read_samples(top, bottom), posinf=0, neginf=0)
            pixels = (samples.max(axis=2) if samples.ndim == 3 else samples).ravel()
            index = max(pixels.size - math.ceil(_HOT_PIXEL_FRACTION * pixels.size) - 1, 0)
            quantile = float(np.partition(pixels, index)[index])
            maximum = float(pixels.max())
            peaks.append(quantile if 0 < 2 * quantile < maximum else maximum)
        return max(*peaks, 0.0)

    def _read_samples(self, top: int, bottom: int) -> NDArray:
        samples = np.asarray(self._crop_upright(self._image, top, bottom))
        if self._low_bytes is None:
            return samples
        low_bytes = np.asarray(self._crop_upright(self._low_bytes, top, bottom))
        return samples[..., :3].astype(np.uint16) << 8 | low_bytes[..., :3]

    def _crop_upright(self, image: Image.Image, top: int, bottom: int) -> Image.Image:
        if self._orientation in (3, 4, 7, 8):  # the first upright row is the last stored row or column
            top, bottom = self.height - bottom, self.height - top
        if bottom - top < self.height:
            image = image.crop((top, 0, bottom, self.width) if self._orientation >= 5 else (0, top, self.width, bottom))
        return image if self._orientation == 1 else image.transpose(_TRANSPOSE_BY_ORIENTATION[self._orientation])


@contextmanager
def decode_image(
    source: ImageSource, *, draft_side: int | None = None, read_low_bytes: bool = True, apply_profile: bool = True
) -> Iterator[DecodedImage]:
    """Decode `source` for the duration of the block. Large files are decoded one at a time in a process.

    Args:
        source: A path, a member of an archive, a PIL image or a uint8 array.
        draft_side: If set, a JPEG file is decoded at the smallest scale that leaves both sides at least this long.
        read_low_bytes: If False, a 16-bit color file is truncated to 8 bits.
        apply_profile: If False, an embedded color profile is ignored.

    Raises:
        InputError: `source` is missing, damaged, not an image, or exceeds a size limit.
    """
    name = source if isinstance(source, str | Path | ArchiveMember) else "The image"
    try:
        if isinstance(source, np.ndarray):
            source = _convert_array(source)
        if isinstance(source, Image.Image):
            _check_size(name, source, MAX_PIXELS)
            yield DecodedImage(source, apply_profile=apply_profile)
            return
        if not isinstance(source, ArchiveMember):
            reject_special_file(source)
            _check_file_size(Path(source))
        if "HEIF" not in Image.OPEN:
            pillow_heif.register_heif_opener()
        with ExitStack() as exit_stack:
            image = exit_stack.enter_context(_open_file(source, _FORMATS))
            _check_size(name, image, _get_max_pixels(image))
            if draft_side:
                image.draft(None, (draft_side, draft_side))
            if image.width * image.height > _LARGE_IMAGE_PIXELS:
                exit_stack.enter_context(_reserve_large_buffer())
            exit_stack.callback(image.close)  # frees the pixels before the lock is released
            low_bytes = None
            if read_low_bytes and _is_16_bit_color(image):
                low_bytes = exit_stack.enter_context(closing(_open_file(source, _FORMATS)))
                _load_low_bytes(low_bytes)
            yield DecodedImage(image, low_bytes, apply_profile=apply_profile)
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{name} has over {MAX_PIXELS // 10**6} megapixels. Scale it down.") from error
    except UnidentifiedImageError as error:
        raise InputError(f"{name} is not an image in a known format. Replace or remove it.") from error
    except FileNotFoundError as error:
        raise InputError(f"{name} does not exist. Check the path.") from error
    except Exception as error:  # decoders raise many exception types on a damaged file
        raise InputError(f"{name} cannot be read ({summarize_error(error)}). Replace or remove it.") from error


def read_sample_type(source: ImageSource) -> str | None:
    """Return `DecodedImage.sample_type` from the header alone, or None if the header is unreadable."""
    if isinstance(source, np.ndarray):
        return None
    if isinstance(source, Image.Image):
        return _get_gray_sample_type(source)
    if isinstance(source, str | Path) and is_special_file(Path(source)):
        return None  # opening it could block, and reading it would consume it
    try:
        with _open_file(source, _HIGH_DEPTH_FORMATS) as image:
            return "uint16" if _is_16_bit_color(image) else _get_gray_sample_type(image)
    except Exception:  # another format, or a damaged file, which decode_image reports
        return None


def _open_file(source: str | Path | ArchiveMember, formats: tuple[str, ...]) -> ImageFile.ImageFile:
    return Image.open(io.BytesIO(source.read_bytes()) if isinstance(source, ArchiveMember) else source, formats=formats)


@contextmanager
def _reserve_large_buffer() -> Iterator[None]:
    """Admit one thread at a time. Pillow's default blocks could stay in that thread's malloc arena once freed."""
    with _large_image_lock:
        block_size = Image.core.get_block_size()
        Image.core.set_block_size(_LARGE_BLOCK_BYTES)
        try:
            yield
        finally:
            Image.core.set_block_size(block_size)


def _convert_array(array: NDArray) -> Image.Image:
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)) or not array.size:
        raise InputError(
            f"An array of {array.dtype} and shape {array.shape} is not an image. Give uint8, as height × width × RGB."
        )
    return Image.fromarray(array)


def _get_max_pixels(image: ImageFile.ImageFile) -> int:
    if image.format in ("AVIF", "HEIF", "WEBP") or image.info.get("progressive") or _is_16_bit_color(image):
        return MAX_BUFFERED_PIXELS
    return MAX_JPEG2000_PIXELS if image.format == "JPEG2000" else MAX_PIXELS


def _check_file_size(path: Path) -> None:
    """Bound the size of WebP, AVIF and HEIC files, which Pillow reads whole before it parses the header."""
    if path.stat().st_size <= MAX_BUFFERED_FILE_BYTES:
        return
    with path.open("rb") as file:
        signature = file.read(8)
    if signature[:4] == b"RIFF" or signature[4:] == b"ftyp":
        raise InputError(
            f"{path} exceeds the limit of {MAX_BUFFERED_FILE_BYTES >> 20} MiB for WebP, AVIF and HEIC. Resize it."
        )


def _check_size(name: str | Path | ArchiveMember, image: Image.Image, max_pixels: int) -> None:
    if not 0 < image.width * image.height <= max_pixels or max(image.size) > MAX_IMAGE_SIDE:
        raise InputError(
            f"{name} is {image.width} × {image.height}, and the limit for its encoding is {max_pixels // 10**6} "
            f"megapixels and 1 to {MAX_IMAGE_SIDE:,} pixels a side. Resize it."
        )


def _read_orientation(image: Image.Image) -> int:
    """ImageOps.exif_transpose also serializes the other tags again, which fails if any of them has the wrong type."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # unparsable metadata does not affect the pixels
        return 1
    return int(orientation) if orientation in _TRANSPOSE_BY_ORIENTATION else 1


def _get_gray_sample_type(image: Image.Image) -> str | None:
    return "uint16" if image.mode.startswith("I;16") else {"I": "int32", "F": "float32"}.get(image.mode)


def _get_raw_mode(decoder_arguments: tuple | str | None) -> str:
    return str(decoder_arguments[0] if isinstance(decoder_arguments, tuple) else decoder_arguments)


def _is_16_bit_color(image: ImageFile.ImageFile) -> bool:
    return image.format in ("PNG", "TIFF") and any(
        _COLOR_16_RAW_MODE.fullmatch(_get_raw_mode(tile.args)) for tile in image.tile[:1]
    )


def _load_low_bytes(image: ImageFile.ImageFile) -> None:
    """Pillow keeps only the high byte of a 16-bit color sample. With the opposite byte order, it keeps the low one."""
    for index, tile in enumerate(image.tile):
        raw_mode = _get_raw_mode(tile.args)
        raw_mode = raw_mode[:-1] + _OPPOSITE_BYTE_ORDER[raw_mode[-1]]
        image.tile[index] = tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
    image.load()
