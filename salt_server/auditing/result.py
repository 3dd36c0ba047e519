"""The result of an audit, as plain data."""

import math
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any

AGREEMENT_LEVELS = (0.8, 0.9, 0.95, 0.99)


@dataclass(frozen=True)
class ExtractionCurve:
    """One extraction attack against one configuration of the server.

    Attributes:
        attack: The attack's registered name.
        scope: The scope of the grant that it needs.
        defense: The options of `serve` that enable the defense, or None for no defense.
        agreement: The fraction of test images for which the copy predicts the tail's class, by number of queries.
        readout_accuracy: The test accuracy of an honest device's linear readout of these logits. None for gradients,
            or if the data has one class.
    """

    attack: str
    scope: str
    defense: str | None
    agreement: dict[int, float]
    readout_accuracy: float | None

    @property
    def label(self) -> str:
        """The curve's name in tables and plots."""
        return f"{self.attack}, {self.defense}" if self.defense else self.attack

    def estimate_query_count(self, level: float) -> int | None:
        """Return the queries at which agreement first reaches `level`, interpolated in their logarithm, or None."""
        points = list(self.agreement.items())
        if points[0][1] >= level:
            return points[0][0]
        for (low_count, low), (high_count, high) in pairwise(points):
            if high >= level:
                return math.floor(low_count * (high_count / low_count) ** ((level - low) / (high - low)))
        return None


@dataclass(frozen=True)
class AuditResult:
    """What `run_audit` measured.

    Attributes:
        model: The model's name.
        split: The last module of the head.
        data: The data set's name.
        test_images: The number of images on which agreement is measured.
        majority_agreement: The agreement of always answering the tail's most frequent class.
        curves: The extraction attacks.
        perturbed_images: The number of images whose features were perturbed.
        perturbation: The fraction of predictions that change, by attack and by relative norm.
        seconds: The wall time, after loading the model.
    """

    model: str
    split: str
    data: str
    test_images: int
    majority_agreement: float
    curves: tuple[ExtractionCurve, ...]
    perturbed_images: int
    perturbation: dict[str, dict[float, float]]
    seconds: float

    def to_summary(self) -> dict[str, Any]:
        """Return the object that `--json` prints."""
        summary = asdict(self)
        for curve, curve_summary in zip(self.curves, summary["curves"], strict=True):
            curve_summary["queries_to_reach"] = {level: curve.estimate_query_count(level) for level in AGREEMENT_LEVELS}
        return summary
