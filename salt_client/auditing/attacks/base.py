"""The interface of an attack, and the registry of the attacks that an audit runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

from salt_client.auditing.context import AttackContext
from salt_client.auditing.metrics import AttackMetrics
from salt_client.auditing.threat_model import Requirement
from salt_common.utils.registry import Registry


class Attack(ABC):
    """An attack on what the server observes. An audit creates it with no arguments, and calls `run` once.

    Attributes:
        title: The description of the attack in reports.
        requires: The inputs that the attack needs. An audit skips the attack if it lacks one.

    Example:
        Reconstruct images from the sign of the features::

            @salt_client.register_attack("sign")
            class SignInversion(salt_client.Attack):
                title = "decoder of the features' signs"

                def run(self, context):
                    return context.task.invert(lambda indices: np.sign(context.adapted(indices)))
    """

    title: ClassVar[str]
    requires: ClassVar[tuple[Requirement, ...]] = ()

    @abstractmethod
    def run(self, context: AttackContext) -> AttackMetrics:
        """Run the attack.

        Args:
            context: The images, the simulated observations, and a cache that all attacks of the audit share.

        Returns:
            `ReconstructionMetrics`, which are reported under "inversion" and count toward `worst_ssim`, or
            `InferenceMetrics`, which are reported under "property" if the attack requires the attribute, and
            otherwise under "labels".
        """


ATTACKS: Registry[Attack] = Registry("attack")


def register_attack(name: str) -> Callable[[type[Attack]], type[Attack]]:
    """Return a class decorator that adds an `Attack` to every later audit in this process.

    Args:
        name: The attack's key in `AuditResult.attacks` and in the JSON summary.

    Raises:
        InputError: The decorator raises it if `name` is already registered.
    """
    return ATTACKS.register(name)
