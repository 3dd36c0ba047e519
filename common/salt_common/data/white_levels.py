"""Infers the sample value that represents white in images of more than 8 bits, whose files do not state it."""

from collections.abc import Collection, Iterable
from contextlib import suppress

from salt_common.data.decoding import decode_image, read_sample_type
from salt_common.data.image_files import ImageSource
from salt_common.errors import InputError

SAMPLE_TYPES = ("uint16", "int32", "float32")
MIN_WHITE_LEVEL = 1e-30  # 255 / white_level must be finite in float32

_STANDARD_WHITE_LEVELS = (1, *(2**bit_count - 1 for bit_count in (8, 10, 12, 14, 16)))
_MAX_OVERSHOOT = 1.1  # resampling leaves samples slightly above the white level
_MIN_RANGE_FRACTION = 1 / 8


def infer_white_level(max_sample: float) -> float:
    """Return the standard white level of data whose largest sample is `max_sample`, or else `max_sample` itself."""
    for white_level in _STANDARD_WHITE_LEVELS:
        if _MIN_RANGE_FRACTION <= max_sample / white_level <= _MAX_OVERSHOOT:
            return float(white_level)
    return max(max_sample, MIN_WHITE_LEVEL)


def measure_white_levels(images: Iterable[ImageSource], skipped_types: Collection[str] = ()) -> dict[str, float]:
    """Return one white level for each sample type among `images`, except `skipped_types`.

    Only the header of an 8-bit file is read. Unreadable files are ignored.
    """
    max_samples: dict[str, float] = {}
    for source in images:
        sample_type = read_sample_type(source)
        if sample_type and sample_type not in skipped_types:
            with suppress(InputError), decode_image(source) as image:
                max_samples[sample_type] = max(image.compute_peak_sample(), max_samples.get(sample_type, 0))
    return {sample_type: infer_white_level(value) for sample_type, value in max_samples.items() if value}
