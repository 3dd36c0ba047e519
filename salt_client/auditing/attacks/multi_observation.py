"""Inversion that combines the transmissions of one image during a training run.

Each epoch sends an image through the adapter, with independent noise. A fraction of the images is also sent once
with no adapter, to fit and evaluate the readout. Those are the most transmitted images.
"""

from dataclasses import replace

import numpy as np

from salt_client.auditing.attacks.base import Attack, register_attack
from salt_client.auditing.context import AttackContext
from salt_client.auditing.metrics import ReconstructionMetrics
from salt_client.auditing.observations import SimulatedObservations
from salt_client.auditing.threat_model import Requirement
from salt_common.utils.typing import Floats, Indices


@register_attack("averaging")
class AveragingAttack(Attack):
    """Averages the noise away over the epochs, and uses its best method on the most transmitted images."""

    title = "averaging of training transmissions"
    requires = (Requirement.TRAINING_TRAFFIC,)

    def run(self, context: AttackContext) -> ReconstructionMetrics:
        metrics = context.task.invert(context.compute_once(_average_transmissions))
        return metrics.mix(
            context.compute_once(_invert_most_transmitted), context.transmission_stats.unadapted_fraction
        )


@register_attack("subtracting")
class DifferencingAttack(Attack):
    """Subtracts the adapted from the unadapted transmission of each image that has both, and inverts the difference."""

    title = "differencing of training transmissions"
    requires = (Requirement.TRAINING_TRAFFIC,)

    def run(self, context: AttackContext) -> ReconstructionMetrics:
        metrics = context.task.invert(context.adapted)
        return metrics.mix(context.compute_once(_invert_difference), context.transmission_stats.unadapted_fraction)


@register_attack("most_transmitted")
class MostTransmittedAttack(Attack):
    """Scores only the most transmitted images, whose leak a mean over all images would hide."""

    title = "best attack on the most transmitted images"
    requires = (Requirement.TRAINING_TRAFFIC,)

    def run(self, context: AttackContext) -> ReconstructionMetrics:
        return context.compute_once(_invert_most_transmitted)


def _average_transmissions(context: AttackContext) -> SimulatedObservations:
    transmission_count = context.transmission_stats.transmission_count
    if context.adapted.channel.is_randomized and transmission_count > 1:
        return replace(context.adapted, transmission_count=transmission_count)
    return context.adapted  # the same object, so that its decoder is shared


def _invert_difference(context: AttackContext) -> ReconstructionMetrics:
    return context.task.invert(lambda indices: context.unadapted(indices) - context.adapted(indices))


def _invert_most_transmitted(context: AttackContext) -> ReconstructionMetrics:
    averaged = context.compute_once(_average_transmissions)

    def observe_both(indices: Indices) -> Floats:
        """Concatenate the channels, so that the decoder learns how to weight the two kinds of transmission."""
        return np.concatenate([context.unadapted(indices), averaged(indices)], axis=1)

    candidates = (
        context.task.invert(observe_both),
        context.task.invert(context.unadapted),
        context.compute_once(_invert_difference),
        context.task.invert(averaged),
    )
    return max(candidates, key=lambda metrics: metrics.ssim)
