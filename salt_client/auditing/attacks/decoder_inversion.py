"""Inversion of one transmission by a trained decoder, at three levels of attacker knowledge."""

from dataclasses import replace

from salt_client.auditing.attacks.base import Attack, register_attack
from salt_client.auditing.context import AttackContext
from salt_client.auditing.metrics import ReconstructionMetrics
from salt_client.channel import Channel


@register_attack("paper")
class NoiseUnawareInversion(Attack):
    """Trains its decoder on the head's undefended features, as the paper's attacker does."""

    title = "noise-unaware decoder (the paper's)"

    def run(self, context: AttackContext) -> ReconstructionMetrics:
        undefended = context.unadapted
        if undefended.channel.is_defended:  # otherwise, the same object shares the noise-aware attacker's decoder
            undefended = replace(undefended, channel=Channel())
        return context.task.invert(context.adapted, trained_on=undefended)


@register_attack("knows_noise")
class NoiseAwareInversion(Attack):
    """Trains its decoder with the channel's defenses, but without the adapter."""

    title = "noise-aware decoder"

    def run(self, context: AttackContext) -> ReconstructionMetrics:
        return context.task.invert(context.adapted, trained_on=context.unadapted)


@register_attack("knows_adapter")
class AdapterAwareInversion(Attack):
    """Trains its decoder with the channel's defenses and the adapter."""

    title = "noise- and adapter-aware decoder"

    def run(self, context: AttackContext) -> ReconstructionMetrics:
        return context.task.invert(context.adapted)
