"""Multiplies a vector under CKKS by a plaintext matrix, with no rotations.

The inputs are the coefficients of a polynomial. Another holds several rows of weights, each reversed. One coefficient
of their product is then the inner product with each row. The server returns only what decrypts those coefficients.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from salt_common.encryption import seal
from salt_common.encryption.buffers import read_array
from salt_common.encryption.fixed_point import (
    OUTPUT_BITS,
    OUTPUT_DTYPE,
    WEIGHT_BITS,
    AffineEncoding,
    Doubles,
    FixedPointMap,
)
from salt_common.encryption.seal import COEFFICIENT_DTYPE, DEGREE, MODULUS_BITS
from salt_common.errors import InputError

_PRODUCT_BITS = MODULUS_BITS - 2
_PRODUCT_SCALE = 2.0**_PRODUCT_BITS
_WEIGHT_SCALE = 2.0**WEIGHT_BITS
_INPUT_SCALE = _PRODUCT_SCALE / _WEIGHT_SCALE
_DISCARDED_BITS = np.uint64(_PRODUCT_BITS - OUTPUT_BITS)


@dataclass(frozen=True)
class BlockLayout:
    """Divides a matrix into blocks that each fit one polynomial.

    Args:
        block_width: The inputs in one ciphertext of a request.
        block_height: The outputs in one ciphertext of a response.
        input_block_count: The ciphertexts of a request.
        output_block_count: The ciphertexts of a response.
    """

    block_width: int
    block_height: int
    input_block_count: int
    output_block_count: int

    @classmethod
    def select(cls, encoding: AffineEncoding) -> "BlockLayout":
        """Return the layout with the fewest ciphertexts, and among those the one with the fewest in a request."""
        layouts = (
            cls(
                DEGREE // height,
                height,
                math.ceil(encoding.input_count / (DEGREE // height)),
                math.ceil(encoding.class_count / height),
            )
            for height in range(1, min(encoding.class_count, DEGREE) + 1)
        )
        return min(layouts, key=lambda layout: layout.input_block_count + layout.output_block_count)

    @property
    def output_indices(self) -> NDArray[np.intp]:
        """The coefficients of a product that are its outputs."""
        return self.block_width * np.arange(1, self.block_height + 1) - 1


@dataclass(frozen=True)
class EncryptedOutputs:
    """The ciphertexts of a response, reduced to what decrypts the outputs.

    Args:
        bodies: For each class, the upper 32 bits of its coefficient in the first polynomial.
        masks: The second polynomial of each ciphertext.
    """

    bodies: bytes
    masks: bytes


class CkksKeyPair:
    """The device's side. It generates a secret key, which is only ever in memory. It is thread-safe.

    Attributes:
        public_key: The only key that evaluation needs.

    Raises:
        InputError: TenSEAL is not installed.
    """

    def __init__(self, encoding: AffineEncoding) -> None:
        self._seal = seal.get_seal_context()
        self._class_count = encoding.class_count
        self._layout = BlockLayout.select(encoding)
        api = self._seal.api
        key_generator = api.KeyGenerator(self._seal.context)
        self._encryptor = api.Encryptor(self._seal.context, key_generator.secret_key())
        self._decryptor = api.Decryptor(self._seal.context, key_generator.secret_key())
        # A public key is an encryption of zero. The bindings have the seeded form only under that name.
        self.public_key = seal.save_seeded(self._encryptor.encrypt_zero_symmetric())

    def encrypt_inputs(self, inputs: Doubles) -> bytes:
        """Return the ciphertexts of `inputs`, a unit vector. Each call draws new randomness."""
        width = self._layout.block_width
        plaintexts = (
            self._seal.encode_coefficients(inputs[start : start + width], _INPUT_SCALE)
            for start in range(0, len(inputs), width)
        )
        return b"".join(seal.save_seeded(self._encryptor.encrypt_symmetric(plaintext)) for plaintext in plaintexts)

    def decrypt_outputs(self, outputs: EncryptedOutputs) -> Doubles:
        """Return the value of each class. Raise InputError if the untrusted `outputs` are malformed."""
        layout = self._layout
        bodies = read_array("bodies", outputs.bodies, OUTPUT_DTYPE, self._class_count)
        masks = read_array("masks", outputs.masks, COEFFICIENT_DTYPE, layout.output_block_count * DEGREE)
        seal.check_coefficients("masks", masks)
        values = []
        for index, mask in enumerate(masks.reshape(-1, DEGREE)):
            if not mask.any():  # SEAL would raise RuntimeError
                raise InputError("masks has a polynomial of zeros. Add an encryption of zero to each ciphertext.")
            block_bodies = bodies[index * layout.block_height : (index + 1) * layout.block_height]
            indices = layout.output_indices[: len(block_bodies)]
            polynomials = np.stack([np.zeros_like(mask), mask])
            polynomials[0, indices] = block_bodies.astype(np.uint64) << _DISCARDED_BITS
            ciphertext = self._seal.load_polynomials(polynomials, _PRODUCT_SCALE)
            self._seal.evaluator.transform_to_ntt_inplace(ciphertext)
            plaintext = self._seal.api.Plaintext()
            self._decryptor.decrypt(ciphertext, plaintext)
            values.append(self._seal.decode_coefficients(plaintext)[indices])
        return np.concatenate(values)


class CkksMap:
    """The server's side, which holds the weights of `affine_map` as plaintexts. It is thread-safe.

    Attributes:
        encoding: That of `affine_map`.

    Raises:
        InputError: TenSEAL is not installed.
    """

    def __init__(self, affine_map: FixedPointMap) -> None:
        self._seal = seal.get_seal_context()
        self.encoding = affine_map.encoding
        self._layout = BlockLayout.select(self.encoding)
        height = self._layout.block_height
        self._plaintexts = [
            self._encode_rows(affine_map.weights[start : start + height])
            for start in range(0, self.encoding.class_count, height)
        ]

    def read_ciphertexts(self, content: bytes) -> NDArray[np.void]:
        """Validate the untrusted result of `encrypt_inputs`. Raise InputError if it is malformed."""
        return seal.read_seeded("ciphertexts", content, self._layout.input_block_count)

    def multiply_ciphertexts(self, ciphertexts: NDArray[np.void], public_key: np.void) -> EncryptedOutputs:
        """Return the outputs, for the results of `read_ciphertexts` and `read_public_key`."""
        api = self._seal.api
        evaluator = self._seal.evaluator
        encryptor = api.Encryptor(self._seal.context, self._seal.load_seeded(public_key, 1.0, api.PublicKey()))
        inputs = [self._seal.load_seeded(item, _INPUT_SCALE, api.Ciphertext()) for item in ciphertexts]
        product = api.Ciphertext()
        bodies = []
        masks = []
        for plaintexts in self._plaintexts:
            # Without a new encryption of zero, a device could divide the result by its ciphertext, and get the weights.
            total = api.Ciphertext()
            encryptor.encrypt_zero(total)
            total.scale = _PRODUCT_SCALE
            for index, plaintext in plaintexts.items():
                evaluator.multiply_plain(inputs[index], plaintext, product)
                evaluator.add_inplace(total, product)
            evaluator.transform_from_ntt_inplace(total)
            body, mask = seal.save_polynomials(total)
            bodies.append(body[self._layout.output_indices] >> _DISCARDED_BITS)
            masks.append(mask.tobytes())
        class_bodies = np.concatenate(bodies)[: self.encoding.class_count]
        return EncryptedOutputs(class_bodies.astype(OUTPUT_DTYPE).tobytes(), b"".join(masks))

    def _encode_rows(self, rows: NDArray[np.int64]) -> dict[int, Any]:
        """Return the plaintext of each block of `rows` by its index. SEAL refuses to multiply by a block of zeros."""
        layout = self._layout
        padded_rows = np.pad(rows, ((0, 0), (0, layout.input_block_count * layout.block_width - rows.shape[1])))
        return {
            index: self._seal.encode_coefficients(block[:, ::-1].ravel() / _WEIGHT_SCALE, _WEIGHT_SCALE)
            for index, block in enumerate(np.hsplit(padded_rows, layout.input_block_count))
            if block.any()
        }


def read_public_key(content: bytes) -> np.void:
    """Validate an untrusted `CkksKeyPair.public_key`. Raise InputError if it is malformed."""
    return seal.read_seeded("public_key", content, 1)[0]
