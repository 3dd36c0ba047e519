"""Measures how far a server's gradients are from those of its tail. See docs/gradient-verification.md.

Every probe is sent after the gradient that it checks has arrived, so the server cannot adapt that gradient to it.
Features and gradients have one flat row for each sample.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from salt_common.codecs.base import BUILT_IN_ENCODINGS, Codec
from salt_common.protocol import tensors
from salt_common.utils.typing import Floats

Doubles = NDArray[np.float64]

_EPSILON = 1e-300
_FLOAT16_TOLERANCE = 1e-3
_FLOAT32_TOLERANCE = 1e-5
_LOGIT_ROUNDING_ERROR = 2 * float(np.finfo(np.float32).eps)

# A relative error e changes a quantized gradient by about e² + 2.1 q e, where q is the codec's own relative error.
_QUANTIZATION_GAIN = 2.1
_ONE_BIT_ERROR = 0.6  # the q of one bit for Gaussian values, for which the formula is exact as e tends to 0
_DITHER_FRACTION = 1e-4

# These are fractions of the features' RMS. A shorter step is lost to rounding, and a longer one crosses many ReLUs.
_STEP_FRACTION = 2e-4
_SINGLE_ELEMENT_STEP_FRACTION = 0.05
_JITTER_FRACTION = 0.1
_MAX_NONLINEARITY = 0.3


class ExactTail(Protocol):
    """The tail in float32, with no codec and no drops."""

    def compute_logits(self, features: Floats, *, keep_graph: bool) -> Floats:
        """Return the logits of a prediction, or of a training step if `keep_graph` is set."""

    def compute_gradient(self, features: Floats, grad_output: Floats) -> tuple[Floats, Floats]:
        """Return the logits and the gradient of the features."""


class TrainingCall(Protocol):
    """What a device sent in one training step."""

    @property
    def tail(self) -> ExactTail:
        """The tail that received the call. Calls with equal tails are checked in one batch."""

    @property
    def gradient_codec(self) -> Codec:
        """The codec in which the gradient was requested."""

    @property
    def is_exact(self) -> bool:
        """Whether the features were lossless, which obliges the server to compute in float32."""

    @property
    def grad_output(self) -> Floats:
        """The gradient of the logits, as the server decoded it."""

    @property
    def logits(self) -> Floats | None:
        """The logits of the forward pass that the gradient belongs to, or None if the server repeated that pass."""

    def decode_sample(self, index: int) -> tuple[Floats, Floats]:
        """Return one sample as the server decoded it, and the factor that drops apply to each gradient element."""

    def replay(self, signs: Floats) -> tuple[Floats | None, Floats]:
        """Repeat the call with `signs * grad_output`. Return its `logits` and its gradient."""


@dataclass(frozen=True)
class ReceivedSample:
    """The `gradient` that the server returned for row `index` of `call`."""

    call: TrainingCall
    index: int
    gradient: Floats


@dataclass(frozen=True)
class SampleErrors:
    """The results of `check_samples` for one sample. An error is a fraction of the gradient's norm.

    Attributes:
        mismatch: The squared relative distance between the received gradient and the encoded exact gradient.
        codec_error: The error that encoding adds to the exact gradient.
        slope_error: An estimate, from one direction, of the exact gradient's error against the logits.
        is_reduced_precision: Whether the training step may have been computed in bfloat16.
        is_one_bit: Whether the server returned only one bit for each element of the exact gradient.
    """

    mismatch: float
    codec_error: float
    slope_error: float
    is_reduced_precision: bool
    is_one_bit: bool


def check_samples(samples: Sequence[ReceivedSample], rng: np.random.Generator) -> list[SampleErrors]:
    """Request the exact gradients of `samples`, which share one tail, and compare them with both other sources.

    A server that answers this request honestly contradicts the gradient that it forged. A server that repeats the
    forgery contradicts its logits.
    """
    tail = samples[0].call.tail
    features, drop_factors = map(np.stack, zip(*(item.call.decode_sample(item.index) for item in samples), strict=True))
    grad_output = np.stack([sample.call.grad_output[sample.index] for sample in samples])
    logits, gradients = tail.compute_gradient(features, grad_output)
    slope_errors, is_nonlinear = _measure_slope_errors(tail, features, grad_output, logits, gradients, rng)
    if is_nonlinear.any():
        # The tail has no derivative where quantized features tie in a max pool, so a nearby point is tested instead.
        jitter = rng.uniform(-_JITTER_FRACTION, _JITTER_FRACTION, features.shape) * _compute_rms(features)
        inputs = ((features + jitter).astype(np.float32)[is_nonlinear], grad_output[is_nonlinear])
        slope_errors[is_nonlinear], _ = _measure_slope_errors(tail, *inputs, *tail.compute_gradient(*inputs), rng)
    return [
        SampleErrors(
            *_compare_with_exact_gradient(sample, gradients[row], drop_factors[row], rng),
            slope_error=float(slope_errors[row]),
            is_reduced_precision=_is_reduced_precision(sample, logits[row]),
            is_one_bit=_is_one_bit(gradients[row]),
        )
        for row, sample in enumerate(samples)
    ]


def check_replay(call: TrainingCall, gradient: Floats, rng: np.random.Generator) -> Doubles | None:
    """Repeat `call` with random rows of `grad_output` negated, and return each sample's mismatch with `gradient`.

    Rounding is deterministic and symmetric about zero, so a true gradient is negated exactly in any precision.
    Return None if the logits differ, as on a replica with other hardware.
    """
    signs = rng.choice(np.array([-1, 1], np.float32), (len(gradient), 1))
    logits, replayed_gradient = call.replay(signs)
    if logits is None or call.logits is None or not np.array_equal(logits, call.logits):
        return None
    return np.array(list(map(_compute_mismatch, gradient, signs * replayed_gradient)))


def estimate_error(mismatch: float, codec_error: float) -> float:
    """Return the relative error before quantization that explains a `mismatch` after it."""
    gain = _QUANTIZATION_GAIN * codec_error
    return float(np.sqrt(gain**2 + 4 * mismatch) - gain) / 2


def _compare_with_exact_gradient(
    sample: ReceivedSample, exact_gradient: Floats, drop_factors: Floats, rng: np.random.Generator
) -> tuple[float, float]:
    """Return the mismatch that the codec does not explain, and the codec's relative error."""
    codec = sample.call.gradient_codec

    def quantize(gradient: NDArray) -> Floats:
        return tensors.unpack(tensors.pack(gradient.astype(np.float32)[None], codec), gradient.shape, 1)[0]

    expected = quantize(exact_gradient)
    codec_error = min(float(_compute_norm(expected - exact_gradient) / (_compute_norm(exact_gradient) + _EPSILON)), 1)
    # Dither reveals a quantizer that is random, or whose threshold coincides with many elements.
    dither = _DITHER_FRACTION * _compute_rms(exact_gradient) * rng.uniform(-1, 1, exact_gradient.shape)
    explained_mismatch = 2 * _compute_mismatch(quantize(exact_gradient + dither), expected) if expected.any() else 0
    if codec.encoding not in BUILT_IN_ENCODINGS:  # its result may depend on the rest of the batch
        explained_mismatch += 4 * codec_error**2
    mismatch = max(_compute_mismatch(sample.gradient, expected * drop_factors) - explained_mismatch, 0)
    return mismatch, max(codec_error, _ONE_BIT_ERROR) if _is_one_bit(exact_gradient) else codec_error


def _measure_slope_errors(
    tail: ExactTail, features: Floats, grad_output: Floats, logits: Floats, gradients: Floats, rng: np.random.Generator
) -> tuple[Doubles, NDArray[np.bool_]]:
    """Compare `gradients` with finite differences along a random direction.

    Returns:
        Each sample's error, and whether the tail was too far from linear for that error to be precise.
    """
    is_one_bit = np.array(list(map(_is_one_bit, gradients)))
    directions = _sample_directions(gradients, is_one_bit, rng)
    offsets = (directions * _compute_rms(features)).astype(np.float32)
    # With unequal steps, the two differences also disagree if the tail saturates, as a layer norm does near zero.
    probes = np.concatenate([features, features + 2 * offsets, features - offsets])
    probe_logits = tail.compute_logits(probes, keep_graph=False)
    if _compute_mismatch(probe_logits[: len(logits)].ravel(), logits.ravel()) > _FLOAT32_TOLERANCE**2:
        probe_logits = tail.compute_logits(probes, keep_graph=True)  # the vendor coarsens the logits of predictions
    center, upper, lower = np.split(probe_logits.astype(np.float64), 3)
    differences = np.stack([(upper - center) / 2, center - lower])
    nonlinearity = _compute_norm(differences[0] - differences[1]) / (_compute_norm(differences.mean(0)) + _EPSILON)

    measured_changes = (differences * grad_output).sum(2)
    claimed_changes = (gradients.astype(np.float64) * offsets).sum(1)
    excess = claimed_changes - claimed_changes.clip(measured_changes.min(0), measured_changes.max(0))
    # One bit claims only that the true element is on its side of the mean, so a greater change is no error.
    min_changes = gradients.mean(1, dtype=np.float64) * offsets.sum(1)
    residuals = np.where(is_one_bit, min_changes - measured_changes.max(0), abs(excess))
    residuals -= _LOGIT_ROUNDING_ERROR * _compute_norm(center * grad_output)
    typical_changes = _compute_norm(gradients) * _compute_norm(offsets) / np.sqrt(features.shape[1])
    errors = residuals / (typical_changes + _EPSILON) - nonlinearity / 3
    return errors.clip(0, 1), nonlinearity > _MAX_NONLINEARITY


def _sample_directions(gradients: Floats, is_one_bit: NDArray[np.bool_], rng: np.random.Generator) -> Doubles:
    """Return random signs for each sample. For a one-bit gradient, return one element with its claimed sign."""
    directions = rng.choice([-_STEP_FRACTION, _STEP_FRACTION], gradients.shape)
    for row in np.flatnonzero(is_one_bit):
        deviations = gradients[row] - gradients[row].mean(dtype=np.float64)
        index = np.argmax(abs(deviations) / rng.exponential(size=len(deviations)))
        directions[row] = 0
        directions[row, index] = np.copysign(_SINGLE_ELEMENT_STEP_FRACTION, deviations[index])
    return directions


def _is_reduced_precision(sample: ReceivedSample, exact_logits: Floats) -> bool:
    logits = sample.call.logits
    if sample.call.is_exact or logits is None:
        return not sample.call.is_exact
    is_bfloat16 = not (logits.view(np.uint32) & 0xFFFF).any()
    return is_bfloat16 or _compute_mismatch(logits[sample.index], exact_logits) > _FLOAT16_TOLERANCE**2


def _is_one_bit(gradient: Floats) -> bool:
    low = gradient.min()
    high = gradient.max()
    return bool(low < high and ((gradient == low) | (gradient == high)).all())


def _compute_mismatch(first: Floats, second: Floats) -> float:
    """Return the squared distance over the product of the norms: 0 if equal, and at least 2 if orthogonal."""
    return min(float(_compute_norm(first - second) ** 2 / (_compute_norm(first) * _compute_norm(second) + 1e-200)), 1e6)


def _compute_norm(values: NDArray) -> Doubles:
    return np.sqrt(np.square(values, dtype=np.float64).sum(-1))


def _compute_rms(values: Floats) -> Doubles:
    """Return each row's RMS as a column, or 1 for a row of zeros, such as a transform's coefficients may be."""
    rms = _compute_norm(values)[..., None] / np.sqrt(values.shape[-1])
    return np.where(rms > 0, rms, 1.0)
