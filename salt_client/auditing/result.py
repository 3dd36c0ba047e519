"""The result of an audit, as data. `salt_client.reporting` renders it."""

from collections.abc import Collection
from dataclasses import dataclass, field

from salt_client.artifacts.adapter import SavedAdapter
from salt_client.auditing.metrics import AttackMetrics, InferenceMetrics, ReconstructionMetrics
from salt_client.auditing.threat_model import Requirement
from salt_client.defenses.accounting import PrivacyGuarantee
from salt_common.utils.typing import Floats


@dataclass(frozen=True)
class AttackResult:
    """The metrics that an attack returned, with the attack's `title` and `requires`."""

    title: str
    requires: Collection[Requirement]
    metrics: AttackMetrics


@dataclass(frozen=True)
class NoiseSweepPoint:
    """The accuracy and the inversion SSIM at one noise level.

    `accuracy` is None where measuring it would have sent features with less noise than the adapter's.
    """

    noise: float
    accuracy: float | None
    ssim: float


@dataclass(frozen=True)
class LabelLeakage:
    """The highest accuracy of the label attacks that see only `gradients`, and of those that see only `predictions`.

    A prediction shows the server features and logits. A value is None if no such attack ran.
    """

    gradients: float | None
    predictions: float | None


@dataclass(frozen=True)
class AuditResult:
    """Everything that an audit measured.

    Attributes:
        adapter: The audited adapter, with the channel that it was audited over.
        data: The name of the data set.
        images: The number of "auxiliary" images that attackers trained on, of "target" images that they attacked, and
            of "test" images that `accuracy` was measured on.
        accuracy: The adapter's test accuracy.
        originals: The target images that correspond to each attack's `examples`.
        attacks: The result of each attack that ran, by its registered name.
        floor: The metrics of predicting the mean auxiliary image, which needs no features.
        sweep: The accuracy and the SSIM at five noise levels.
        guarantee: The differential privacy of one prediction, or None if the channel adds no noise.
    """

    adapter: SavedAdapter
    data: str
    images: dict[str, int]
    accuracy: float
    originals: Floats = field(repr=False)
    attacks: dict[str, AttackResult]
    floor: ReconstructionMetrics
    sweep: tuple[NoiseSweepPoint, ...]
    guarantee: PrivacyGuarantee | None

    @property
    def inversion(self) -> dict[str, ReconstructionMetrics]:
        """The metrics of the attacks that reconstruct images, by name."""
        return {
            name: attack.metrics
            for name, attack in self.attacks.items()
            if isinstance(attack.metrics, ReconstructionMetrics)
        }

    @property
    def labels(self) -> dict[str, InferenceMetrics]:
        """The metrics of the attacks that infer labels, by name."""
        return self._select_inference_metrics(uses_attribute=False)

    @property
    def label_leakage(self) -> LabelLeakage:
        """What training's gradients reveal, separately from what any prediction reveals."""
        gradient_accuracies = []
        prediction_accuracies = []
        for name, metrics in self.labels.items():
            requirements = set(self.attacks[name].requires)
            if requirements == {Requirement.GRADIENTS}:
                gradient_accuracies.append(metrics.accuracy)
            elif Requirement.GRADIENTS not in requirements:
                prediction_accuracies.append(metrics.accuracy)
        return LabelLeakage(max(gradient_accuracies, default=None), max(prediction_accuracies, default=None))

    @property
    def attributes(self) -> dict[str, InferenceMetrics]:
        """The metrics of the attacks that infer the user's attribute, by name."""
        return self._select_inference_metrics(uses_attribute=True)

    @property
    def worst_ssim(self) -> float:
        """The highest SSIM of any attack."""
        return max(metrics.ssim for metrics in self.inversion.values())

    @property
    def training_images_excluded(self) -> bool:
        """Whether the test split is free of training images. An export cannot identify them."""
        return len(self.adapter.training_digests) > 0

    def _select_inference_metrics(self, *, uses_attribute: bool) -> dict[str, InferenceMetrics]:
        return {
            name: attack.metrics
            for name, attack in self.attacks.items()
            if isinstance(attack.metrics, InferenceMetrics)
            and (Requirement.ATTRIBUTE in attack.requires) == uses_attribute
        }


def find_worst_single_transmission_ssim(attacks: dict[str, AttackResult]) -> float:
    """Return the highest SSIM of the attacks that see one transmission of an image, as a prediction reveals."""
    return max(
        attack.metrics.ssim
        for attack in attacks.values()
        if isinstance(attack.metrics, ReconstructionMetrics) and Requirement.TRAINING_TRAFFIC not in attack.requires
    )
