"""Selects the gradients to check for forgery, and accumulates the evidence. See docs/gradient-verification.md.

The tail is frozen, so a gradient can be checked at any later time. The samples of a check are drawn in secret from all
steps since the previous check, so the server gains nothing from knowing when checks happen.
"""

import logging
import math
import threading
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from salt_client.defenses import gradient_checks
from salt_client.defenses.gradient_checks import ExactTail, ReceivedSample, SampleErrors, TrainingCall
from salt_common.codecs.base import BUILT_IN_ENCODINGS
from salt_common.errors import GradientVerificationError
from salt_common.utils.metrics import CallMetrics
from salt_common.utils.typing import Floats

log = logging.getLogger(__name__)

# A window has as many samples as all earlier ones together, so a short run is checked often enough too.
_MAX_WINDOW_SAMPLES = 4096
_SAMPLES_PER_CHECK = 8
_MAX_SAMPLES_PER_CHECK = 32  # while a score is suspicious

# A replay repeats a whole batch, so it follows steps 1, 4, 16 and 64, and then every 64th.
_REPLAY_INTERVAL_FACTOR = 3
_MAX_REPLAY_INTERVAL = 64
_MIN_REPLAY_LOGIT_COUNT = 64  # fewer logits may be equal on different hardware by chance

_SUSPICIOUS_SCORE = 0.02
ALARM_SCORE = 0.15

_FLOAT32_MAX_ERROR = 0.03
# Rounding to bfloat16 switches ReLUs, which changes the gradient of a ResNet-50 by up to 40%, a mismatch of 0.45.
_BFLOAT16_MAX_MISMATCH = 0.8


@dataclass
class _Score:
    """A cumulative sum (CUSUM) of squared relative errors above their tolerance.

    The limit on one sample's evidence makes an alarm need several samples, since float32 too can switch a ReLU.
    """

    max_evidence: float = 0.06
    decay: float = 0.001
    value: float = 0.0

    def add_evidence(self, evidence: float) -> None:
        self.value = max(self.value + min(max(evidence, 0), self.max_evidence) - self.decay, 0)


@dataclass
class _Window:
    """The steps since the previous check.

    Attributes:
        sample_count: The number of their samples.
        candidates: A weighted reservoir sample of them, by descending priority.
        replay_priority: The priority of `replay_step`.
        replay_step: One of the steps, with its whole gradient.
    """

    sample_count: int = 0
    candidates: list[tuple[float, ReceivedSample]] = field(default_factory=list)
    replay_priority: float = -1.0
    replay_step: tuple[TrainingCall, Floats] | None = None


class GradientVerifier:
    """Verifies a random subset of a run's gradients. All steps of the run share one instance.

    Checks run on a thread of their own, so their round trips do not stall training. A step waits only for the first
    check, for the checks that follow a suspicious result, and for a check that is a whole window late.

    Args:
        rng: Chooses the probes. A server that could predict it could evade them, so only a test should pass one.

    Attributes:
        metrics: The time and the bytes of the probes.
        gradient_sample_count: The number of gradients that the probes requested.
        max_score: The highest score so far. One above `ALARM_SCORE` raises the error.
    """

    def __init__(self, rng: np.random.Generator | None = None) -> None:
        self.metrics = CallMetrics()
        self.gradient_sample_count = 0
        self.max_score = 0.0
        self._rng = rng or np.random.default_rng()
        self._lock = threading.Lock()
        self._window = _Window()
        self._step_count = 0
        self._earlier_sample_count = 0
        self._norm_sums = np.zeros(2)
        self._executor = ThreadPoolExecutor(1, "gradient-verifier")
        self._latest_check: Future[None] | None = None
        # Only the executor's thread modifies these.
        self._exact_score = _Score()
        self._reduced_score = _Score(max_evidence=0.04, decay=0.01)
        self._slope_score = _Score()
        self._replay_score = _Score()
        self._next_replay_step = 1
        self._has_reported_one_bit = False

    def record_gradient(self, call: TrainingCall, gradient: Floats) -> None:
        """Add the result of `call` to the window, and start a check if the window is full.

        Raises:
            GradientVerificationError: This check or an earlier one has found forged gradients.
        """
        with self._lock:
            self._add_to_window(call, gradient)
            is_urgent = not self._earlier_sample_count or self._is_suspicious()
            check = self._latest_check
            if is_urgent or self._window.sample_count >= self._get_window_size():
                new_check = self._start_check(_SAMPLES_PER_CHECK)
                check = new_check if is_urgent else check
            elif check and not check.done():
                return
        self._wait_for_check(check)

    def verify_pending_gradients(self) -> None:
        """Check the steps since the previous check, and wait for all checks. It raises as `record_gradient` does."""
        with self._lock:
            if self._window.sample_count:
                self._start_check(math.ceil(_SAMPLES_PER_CHECK * self._window.sample_count / self._get_window_size()))
            check = self._latest_check
        self._wait_for_check(check)

    def _wait_for_check(self, check: "Future[None] | None") -> None:
        """Raise the error of `check`. Later steps do not raise that of a failed call again, so they may retry."""
        if check and (error := check.exception()):
            with self._lock:
                if self._latest_check is check:
                    self._latest_check = None
            raise error

    def _get_window_size(self) -> int:
        return min(self._earlier_sample_count, _MAX_WINDOW_SAMPLES)

    def _add_to_window(self, call: TrainingCall, gradient: Floats) -> None:
        """Weight each sample by its received and its expected norm, to find both an inflated and a zeroed gradient."""
        norms = np.sqrt([np.einsum("ij,ij->i", rows, rows) for rows in (gradient, call.grad_output)], dtype=np.float64)
        norms = np.nan_to_num(norms, posinf=1e20)
        self._norm_sums += norms.sum(axis=1)
        weights = norms[0] + norms[1] * (self._norm_sums[0] / self._norm_sums[1] if self._norm_sums.all() else 1)
        priorities = weights / self._rng.exponential(size=len(weights))
        window = self._window
        min_priority = window.candidates[-1][0] if len(window.candidates) == _MAX_SAMPLES_PER_CHECK else 0
        for index in np.argsort(-priorities)[:_MAX_SAMPLES_PER_CHECK].tolist():
            if priorities[index] > min_priority:
                window.candidates.append((priorities[index], ReceivedSample(call, index, gradient[index].copy())))
        window.candidates = sorted(window.candidates, key=lambda item: -item[0])[:_MAX_SAMPLES_PER_CHECK]
        if priorities.max() > window.replay_priority and _is_replayable(call):
            window.replay_priority = priorities.max()
            window.replay_step = (call, gradient.copy())
        window.sample_count += len(gradient)
        self._step_count += 1

    def _start_check(self, sample_count: int) -> "Future[None]":
        rng = np.random.default_rng(self._rng.integers(2**63, size=2))
        check_window = partial(self._check_window, self._window, sample_count, self._step_count, rng)
        previous_check = self._latest_check

        def run_check() -> None:
            if previous_check:
                previous_check.result()  # or a server could evade a check by failing its probes
            check_window()

        self._latest_check = self._executor.submit(run_check)
        self._earlier_sample_count += self._window.sample_count
        self._window = _Window()
        return self._latest_check

    def _check_window(self, window: _Window, sample_count: int, step_count: int, rng: np.random.Generator) -> None:
        self._raise_if_forged()
        samples = [sample for _, sample in window.candidates]
        results = self._check_samples(samples[:sample_count], rng)
        # In these cases the comparison with an exact gradient cannot find a small forgery.
        is_imprecise = any(result.is_reduced_precision or result.is_one_bit for result in results)
        if not (window.replay_step and is_imprecise):
            self._replay_score.value = 0
        elif step_count >= self._next_replay_step or self._is_suspicious():
            self._next_replay_step = step_count + min(_REPLAY_INTERVAL_FACTOR * step_count, _MAX_REPLAY_INTERVAL)
            self._check_replay(*window.replay_step, max(result.codec_error for result in results), rng)
        for start in range(sample_count, len(samples), _SAMPLES_PER_CHECK):
            if self._is_suspicious():
                self._check_samples(samples[start : start + _SAMPLES_PER_CHECK], rng)

    def _check_samples(self, samples: Iterable[ReceivedSample], rng: np.random.Generator) -> list[SampleErrors]:
        samples_by_tail: dict[ExactTail, list[ReceivedSample]] = defaultdict(list)
        for sample in samples:
            samples_by_tail[sample.call.tail].append(sample)
        results = [item for batch in samples_by_tail.values() for item in gradient_checks.check_samples(batch, rng)]
        for result in results:
            # The score that does not apply decays too, since the run may have moved to a replica with other hardware.
            is_reduced = result.is_reduced_precision
            self._reduced_score.add_evidence(result.mismatch - _BFLOAT16_MAX_MISMATCH if is_reduced else 0)
            self._exact_score.add_evidence(0 if is_reduced else _compute_evidence(result.mismatch, result.codec_error))
            self._slope_score.add_evidence(result.slope_error**2)
            self._raise_if_forged()
        if not self._has_reported_one_bit and results and all(result.is_one_bit for result in results):
            self._has_reported_one_bit = True
            log.warning("The server returns only one-bit gradients, so a small forgery of them may go undetected.")
        return results

    def _check_replay(self, call: TrainingCall, gradient: Floats, codec_error: float, rng: np.random.Generator) -> None:
        mismatches = gradient_checks.check_replay(call, gradient, rng)
        if mismatches is None:
            self._replay_score.value = 0
            return
        for mismatch in np.sort(mismatches)[-_MAX_SAMPLES_PER_CHECK:]:
            self._replay_score.add_evidence(_compute_evidence(mismatch, codec_error))
        self._raise_if_forged()

    def _get_score(self) -> float:
        scores = (self._exact_score, self._reduced_score, self._slope_score, self._replay_score)
        return max(score.value for score in scores)

    def _is_suspicious(self) -> bool:
        return self._get_score() > _SUSPICIOUS_SCORE

    def _raise_if_forged(self) -> None:
        self.max_score = max(self.max_score, self._get_score())
        if self.max_score > ALARM_SCORE:
            raise GradientVerificationError(
                "The server's gradients are not those of its tail: they contradict its other answers. "
                "Nothing was saved.\nStop using this server, and tell its owner."
            )


def _is_replayable(call: TrainingCall) -> bool:
    """Return whether the codec is symmetric about zero, and the logits can show that a replay rounds equally."""
    has_enough_logits = call.logits is not None and call.logits.size >= _MIN_REPLAY_LOGIT_COUNT
    return has_enough_logits and call.gradient_codec.encoding in BUILT_IN_ENCODINGS


def _compute_evidence(mismatch: float, codec_error: float) -> float:
    return gradient_checks.estimate_error(mismatch, codec_error) ** 2 - _FLOAT32_MAX_ERROR**2
