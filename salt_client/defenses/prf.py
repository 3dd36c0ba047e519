"""The randomness of the defenses: a pseudorandom function (PRF) under a secret key that no server knows."""

import hashlib
import hmac
import secrets
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from salt_common.errors import InputError
from salt_common.utils.files import lock_directory, write_file_atomically
from salt_common.utils.formats import check_format, encode_json, read_json
from salt_common.utils.paths import get_config_directory
from salt_common.utils.typing import Floats

FORMAT = 1
KEY_BYTES = 32

RandomSource = Callable[[NDArray, str, int], NDArray[np.uint32]]
"""Takes a batch of inputs, a label and a count, and returns that many random integers for each input."""


def generate_key() -> bytes:
    """Return a new secret key."""
    return secrets.token_bytes(KEY_BYTES)


def load_or_create_noise_key() -> bytes:
    """Return the device's noise key. It is stored on first use, so that a later process gives an image the same noise.

    Raises:
        InputError: The key file is invalid.
    """
    path = get_config_directory() / "noise.json"
    if not path.exists():
        with lock_directory(path.parent):
            if not path.exists():
                write_file_atomically(path, encode_json({"format": FORMAT, "key": generate_key().hex()}), mode=0o600)
    settings = read_json(path)
    check_format(settings, FORMAT, path)
    key = settings.get("key")
    if not isinstance(key, str) or len(key) != 2 * KEY_BYTES:
        raise InputError(f"{path} contains no valid key. Restore it, or remove it to generate a new one.")
    return key.encode()


def create_keyed_prf(key: bytes) -> RandomSource:
    """Return the PRF of `key`.

    A repeated input gets the same values, so its transmissions cannot be averaged. An input that differs by one bit
    gets independent values, so its noise cannot be subtracted from another's.
    """

    def generate_integers(inputs: NDArray, label: str, count: int) -> NDArray[np.uint32]:
        label_key = hmac.digest(key, label.encode(), "sha256")
        seeds = (hmac.digest(label_key, sample.tobytes(), "sha256") for sample in inputs)
        stream = b"".join(hashlib.shake_128(seed).digest(4 * count) for seed in seeds)
        return np.frombuffer(stream, "<u4").reshape(len(inputs), count)

    return generate_integers


class RandomSampler:
    """The random values of one defense for one batch. Each call returns new values, with one row for each sample.

    Args:
        random_source: The PRF.
        inputs: The undefended features, which are the PRF's inputs.
        label: Identifies the defense and its settings.
    """

    def __init__(self, random_source: RandomSource, inputs: Floats, label: str) -> None:
        self._random_source = random_source
        self._inputs = inputs
        self._label = label
        self._call_count = 0

    def sample_uniform(self, count: int) -> Floats:
        """Return `count` values for each sample, uniform in (0, 1]."""
        return to_uniform(self._generate_integers(count))

    def sample_normal(self, count: int) -> Floats:
        """Return `count` standard normal values for each sample."""
        return to_standard_normal(self._generate_integers(count + count % 2))[:, :count]

    def _generate_integers(self, count: int) -> NDArray[np.uint32]:
        label = f"{self._label} call {self._call_count}" if self._call_count else self._label
        self._call_count += 1
        return self._random_source(self._inputs, label, count)


def to_uniform(integers: NDArray[np.uint32]) -> Floats:
    """Convert random integers to floats that are uniform in (0, 1]."""
    values = integers.astype(np.float32)
    values += 0.5
    values *= 2.0**-32
    return values


def to_standard_normal(integers: NDArray[np.uint32]) -> Floats:
    """Convert an even number of random integers in each row to normal values, by the Box–Muller transform."""
    radius_values, angle_values = np.split(to_uniform(integers), 2, axis=1)
    radii = np.sqrt(-2 * np.log(radius_values))
    angles = angle_values * np.float32(2 * np.pi)
    return np.concatenate([radii * np.cos(angles), radii * np.sin(angles)], axis=1)
