"""Assigns the elements of a sample to packets pseudo-randomly, so that a lost packet resembles random element drops."""

import functools

import numpy as np
from numpy.typing import NDArray

from salt_common.errors import LimitError
from salt_common.limits import MAX_PACKETS, MIN_PACKETS, PACKET_BYTES


def compute_packet_count(sample_size: int, bits_per_element: int) -> int:
    """Return the number of packets for one sample, such that each fits a datagram without compression.

    Raises:
        LimitError: The sample needs more than `MAX_PACKETS` packets.
    """
    packet_count = max(-(-sample_size * bits_per_element // (8 * PACKET_BYTES)), min(MIN_PACKETS, sample_size))
    if packet_count > MAX_PACKETS:
        raise LimitError(
            f"The features need {packet_count} packets, and the limit is {MAX_PACKETS}. Use a later split."
        )
    return packet_count


def assign_packets(sample_size: int, packet_count: int) -> NDArray[np.intp]:
    """Return the packet index of each element."""
    return _create_permutation(sample_size) % packet_count


@functools.lru_cache(8)
def get_packet_indices(sample_size: int, packet_count: int) -> list[NDArray[np.intp]]:
    """Return the element indices of each packet, in ascending order. The result is cached and must not be modified."""
    assignment = assign_packets(sample_size, packet_count)
    return np.split(np.argsort(assignment, kind="stable"), np.cumsum(np.bincount(assignment))[:-1])


@functools.lru_cache(8)
def _create_permutation(size: int) -> NDArray[np.intp]:
    return np.argsort(np.random.PCG64(0).random_raw(size), kind="stable")
