"""Converts between NumPy arrays and the CKKS objects of Microsoft SEAL, as TenSEAL binds them.

SEAL's serialization is compressed, and states its own sizes and parameters. So it is never exchanged with a peer. The
protocol has arrays of a fixed size, and this module writes the headers around them.
"""

import ctypes
import functools
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from salt_common.encryption.buffers import read_array
from salt_common.encryption.fixed_point import Doubles
from salt_common.errors import InputError

DEGREE = 4096
MODULUS_BITS = 60  # 128-bit security allows 109 at this degree
MODULUS = 2**MODULUS_BITS - 2**14 + 1  # a prime that is 1 modulo 2 × DEGREE

COEFFICIENT_DTYPE = np.dtype("<u8")
_SEED_BYTES = 64
SEEDED_DTYPE = np.dtype([("coefficients", COEFFICIENT_DTYPE, DEGREE), ("seed", np.uint8, _SEED_BYTES)])
"""A fresh symmetric ciphertext: its first polynomial in NTT form, and the seed of its second, which is uniform."""

_HEADER = struct.Struct("<5sBHQ")  # magic number and version, compression, padding, size
_METADATA = struct.Struct("<4Q?3QdQ")  # parms_id, NTT form, polynomials, degree, primes, scale, correction factor
_COUNT = struct.Struct("<Q")
_COEFFICIENTS_OFFSET = _METADATA.size + _HEADER.size + _COUNT.size
_BLAKE2XB = b"\x01"
_MFD_CLOEXEC = 1


class SealContext:
    """The protocol's CKKS parameters. It is thread-safe. Get the instance from `get_seal_context`.

    Attributes:
        api: The module `tenseal.sealapi`.
        context: The `SEALContext`.
        evaluator: Its `Evaluator`.
    """

    def __init__(self, api: Any) -> None:
        parameters = api.EncryptionParameters(api.SCHEME_TYPE.CKKS)
        parameters.set_poly_modulus_degree(DEGREE)
        parameters.set_coeff_modulus([api.Modulus(MODULUS)])
        self.api = api
        self.context = api.SEALContext(parameters, False, api.SEC_LEVEL_TYPE.TC128)
        self.evaluator = api.Evaluator(self.context)  # it rejects parameters below that security level
        self._encoder = api.CKKSEncoder(self.context)
        self._magic_and_version = _HEADER.unpack_from(_save_object(parameters))[0]
        # Slot i is the polynomial's value at ζ^(3^i), where ζ is exp(iπ / DEGREE).
        self._slot_exponents = np.array([pow(3, index, 2 * DEGREE) for index in range(DEGREE // 2)])

    def encode_coefficients(self, coefficients: Doubles, scale: float) -> Any:
        """Return the `Plaintext` whose polynomial is `coefficients` times `scale`, rounded."""
        slots = np.fft.ifft(coefficients, 2 * DEGREE, norm="forward")[self._slot_exponents]
        plaintext = self.api.Plaintext()
        self._encoder.encode(slots.tolist(), scale, plaintext)
        return plaintext

    def decode_coefficients(self, plaintext: Any) -> Doubles:
        """Return the polynomial of `plaintext`, divided by its scale."""
        values = np.zeros(2 * DEGREE, np.complex128)
        values[self._slot_exponents] = self._encoder.decode_complex(plaintext)
        return np.fft.fft(values)[:DEGREE].real * (2 / DEGREE)

    def load_seeded(self, item: np.void, scale: float, destination: Any) -> Any:
        """Load an item of `read_seeded` into `destination`, a `Ciphertext` or a `PublicKey`, and return that."""
        generator = self._prepend_header(_BLAKE2XB + item["seed"].tobytes())
        return self._load_ciphertext(destination, item["coefficients"], True, scale, generator)

    def load_polynomials(self, polynomials: NDArray[np.uint64], scale: float) -> Any:
        """Return the `Ciphertext` that has two `polynomials`, which are not in NTT form."""
        return self._load_ciphertext(self.api.Ciphertext(), polynomials, False, scale)

    def _load_ciphertext(
        self, destination: Any, coefficients: NDArray[np.uint64], is_ntt: bool, scale: float, generator: bytes = b""
    ) -> Any:
        metadata = _METADATA.pack(*self.context.first_parms_id(), is_ntt, 2, DEGREE, 1, scale, 1)
        array = self._prepend_header(_COUNT.pack(coefficients.size) + coefficients.tobytes())
        with _create_memory_file() as path:
            path.write_bytes(self._prepend_header(metadata + array + generator))
            destination.load(self.context, str(path))
        return destination

    def _prepend_header(self, content: bytes) -> bytes:
        return _HEADER.pack(self._magic_and_version, 0, 0, _HEADER.size + len(content)) + content


@functools.cache
def get_seal_context() -> SealContext:
    """Return the process's context. Raise InputError if TenSEAL is not installed."""
    try:
        from tenseal import sealapi
    except ImportError as error:
        raise InputError(
            "--encrypted needs TenSEAL on both the device and the server, and one of them lacks it.\n"
            "Install the extra `encrypted` on both, with Python 3.11 or later, or use --second-server."
        ) from error
    return SealContext(sealapi)


def read_seeded(name: str, content: bytes, count: int) -> NDArray[np.void]:
    """Return the `count` items of SEEDED_DTYPE in the untrusted field `name`. Raise InputError if it is invalid."""
    items = read_array(name, content, SEEDED_DTYPE, count)
    check_coefficients(name, items["coefficients"])
    return items


def check_coefficients(name: str, coefficients: NDArray[np.uint64]) -> None:
    """Raise InputError unless all `coefficients` of the field `name` are below MODULUS."""
    if int(coefficients.max()) >= MODULUS:
        raise InputError(f"{name} has the coefficient {coefficients.max()}. Send values below {MODULUS}.")


def save_seeded(ciphertext: Any) -> bytes:
    """Return the result of `Encryptor.encrypt_symmetric` as an item of SEEDED_DTYPE."""
    content = _save_coefficients(ciphertext)
    return content[: DEGREE * COEFFICIENT_DTYPE.itemsize] + content[-_SEED_BYTES:]


def save_polynomials(ciphertext: Any) -> NDArray[np.uint64]:
    """Return the two polynomials of a `Ciphertext`, as rows."""
    return np.frombuffer(_save_coefficients(ciphertext), COEFFICIENT_DTYPE).reshape(2, DEGREE)


def _save_coefficients(ciphertext: Any) -> bytes:
    """Return the uncompressed serialization of this process's own `ciphertext`, from its first coefficient."""
    frame = _save_object(ciphertext)[_HEADER.size :]
    return zstandard.ZstdDecompressor().decompressobj().decompress(frame)[_COEFFICIENTS_OFFSET:]


def _save_object(seal_object: Any) -> bytes:
    with _create_memory_file() as path:
        seal_object.save(str(path))
        return path.read_bytes()


@contextmanager
def _create_memory_file() -> Iterator[Path]:
    """Yield the path of an empty file, since the bindings take only paths. It needs no writable file system."""
    # The interpreters that uv installs lack os.memfd_create.
    descriptor = _get_libc().memfd_create(b"seal", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        yield Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


@functools.cache
def _get_libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
