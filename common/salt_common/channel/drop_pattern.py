"""Seeded masks of dropped elements, which the client and the server derive independently."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from salt_common.channel.interleaving import assign_packets
from salt_common.errors import InputError
from salt_common.limits import MAX_PACKETS
from salt_common.utils.typing import Floats
from salt_common.utils.validation import check_range

_MAX_MEAN_BURST_LENGTH = 1000


@dataclass(frozen=True)
class DropPattern:
    """The simulated drops of one transmission of a batch.

    Args:
        rates: One drop rate for the batch, or one for each sample.
        seed: The seed of the mask.
        rescale: Whether the receiver divides each sample by its received fraction.
        packet_count: If nonzero, each sample is interleaved over this many packets, and whole packets are dropped.
        mean_burst_length: If nonzero, the mean number of consecutive dropped packets.
    """

    rates: tuple[float, ...]
    seed: int
    rescale: bool
    packet_count: int = 0
    mean_burst_length: float = 0.0

    def compute_mask(self, shape: tuple[int, int]) -> NDArray[np.bool_]:
        """Return a mask that is True for each received element of a (batch size, sample size) matrix.

        Raises:
            InputError: A field is out of range for `shape`.
        """
        batch_size, sample_size = shape
        rates = np.array(self.rates, np.float32)  # the wire's precision, so that both ends compute the same mask
        _check_rates(rates, batch_size)
        if not self.packet_count:
            return self._generate_uint16(shape) >= _to_threshold(rates)[:, None]
        check_burst_length(self.mean_burst_length)
        check_range("drops.packets", self.packet_count, 1, min(sample_size, MAX_PACKETS))
        packet_mask = self._compute_packet_mask(rates, batch_size)
        return packet_mask.take(assign_packets(sample_size, self.packet_count), axis=1)

    def _compute_packet_mask(self, rates: Floats, batch_size: int) -> NDArray[np.bool_]:
        """Drop packets independently, or in bursts by a Gilbert-Elliott chain whose bad state drops every packet."""
        random_values = self._generate_uint16((batch_size, self.packet_count))
        mask = random_values >= _to_threshold(rates)[:, None]
        if not self.mean_burst_length:
            return mask
        # Bursts are longer than requested where the drop rate could not otherwise be reached.
        end_probability = np.minimum(1 / np.float32(self.mean_burst_length), (1 - rates) / np.maximum(rates, 1e-6))
        start_threshold = _to_threshold(end_probability * rates / np.maximum(1 - rates, 1e-6))
        continue_threshold = _to_threshold(1 - end_probability)
        for index in range(1, self.packet_count):
            threshold = np.where(mask[:, index - 1], start_threshold, continue_threshold)
            mask[:, index] = random_values[:, index] >= threshold
        return mask

    def _generate_uint16(self, shape: tuple[int, int]) -> NDArray[np.uint16]:
        # NumPy keeps a bit generator's raw stream the same in every release, which it does not promise for Generator.
        count = math.prod(shape)
        values = np.random.PCG64(self.seed).random_raw(-(-count // 4)).astype("<u8", copy=False).view("<u2")
        return values[:count].reshape(shape)


def check_burst_length(mean_burst_length: float) -> None:
    """Raise InputError unless `mean_burst_length` is 0, which disables bursts, or a supported number of packets."""
    if mean_burst_length:
        check_range("burst", mean_burst_length, 1, _MAX_MEAN_BURST_LENGTH)


def compute_mask_and_scale(drops: Sequence[DropPattern], shape: tuple[int, int]) -> tuple[NDArray[np.bool_], Floats]:
    """Return the mask of elements that pass all `drops`, and the factor by which the receiver scales each sample."""
    combined_mask = np.ones(shape, np.bool_)
    scale = np.ones((shape[0], 1), np.float32)
    for pattern in drops:
        mask = pattern.compute_mask(shape)
        combined_mask &= mask
        if pattern.rescale:
            received_count = mask.view(np.uint8).sum(axis=1, keepdims=True, dtype=np.uint32)
            scale *= shape[1] / np.maximum(received_count, 1)
    return combined_mask, scale


def _check_rates(rates: Floats, batch_size: int) -> None:
    if len(rates) not in (1, batch_size):
        raise InputError(f"A batch of {batch_size} needs one drop rate, or one for each sample, got {len(rates)}.")
    is_valid = (rates >= 0) & (rates <= 1)
    if not is_valid.all():
        raise InputError(f"Drop rates must be in [0, 1], got {rates[~is_valid][0]}.")


def _to_threshold(probabilities: NDArray) -> NDArray[np.uint16]:
    return np.minimum(probabilities * 65536, 65535).astype(np.uint16)
