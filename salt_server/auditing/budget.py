"""Sizes an audit by multiply-adds, so that it takes a few minutes on two cores for any model, and repeats exactly."""

import math
from dataclasses import dataclass

_QUERY_MACS = 3.5e12
_TRAINING_MACS = 3e11  # forward only, and for one curve
_PERTURBATION_MACS = 3e10  # for one forward pass of all samples
_MAX_STORED_ELEMENTS = 1 << 27

# The time of decoding and of elementwise operations, in multiply-adds of a convolution.
_MACS_PER_INPUT_VALUE = 3000
_MACS_PER_FEATURE = 50

_MIN_QUERY_COUNT = 4
_QUERY_COUNT_FACTOR = 4
_DEFAULT_QUERY_COUNT_RANGE = (16, 4096)
_TEST_COUNT_RANGE = (32, 2000)
_PERTURBATION_COUNT_RANGE = (4, 200)

_STEPS_PER_ROOT_QUERY = 15
_MIN_PREFERRED_STEP_COUNT = 80
_MIN_STEP_COUNT = 10
_BATCH_SIZE = 32


@dataclass(frozen=True)
class ModelCosts:
    """The multiply-adds and the sizes of one sample."""

    total_macs: int
    tail_macs: int
    copy_macs: int
    input_size: int
    feature_size: int


@dataclass(frozen=True)
class AuditBudget:
    """The size of an audit.

    Attributes:
        step_counts: The optimizer steps of a copy, by its number of queries, in ascending order.
        batch_size: The batch size of those steps.
        test_count: The maximum number of images on which agreement is measured.
        perturbation_count: The maximum number of images whose features are perturbed.
    """

    step_counts: dict[int, int]
    batch_size: int
    test_count: int
    perturbation_count: int


def select_budget(costs: ModelCosts, max_query_count: int | None) -> AuditBudget:
    """Return the budget for a model. An explicit `max_query_count` also lifts the limit on training the copies."""
    image_macs = costs.total_macs + costs.tail_macs + _MACS_PER_INPUT_VALUE * costs.input_size
    image_count = min(_QUERY_MACS / image_macs, _MAX_STORED_ELEMENTS / costs.feature_size)
    last_count = max_query_count or _clip(2 ** int(math.log2(max(0.75 * image_count, 1))), _DEFAULT_QUERY_COUNT_RANGE)
    query_counts = [_MIN_QUERY_COUNT * _QUERY_COUNT_FACTOR**index for index in range(last_count.bit_length())]
    query_counts = [*(count for count in query_counts if count < last_count), last_count]

    steps = {count: max(_STEPS_PER_ROOT_QUERY * math.sqrt(count), _MIN_PREFERRED_STEP_COUNT) for count in query_counts}
    training_macs = sum(steps.values()) * _BATCH_SIZE * (costs.copy_macs + _MACS_PER_FEATURE * costs.feature_size)
    fraction = 1.0 if max_query_count else min(_TRAINING_MACS / training_macs, 1.0)
    batch_size = _BATCH_SIZE if fraction > 0.5 else _BATCH_SIZE // 2
    fraction *= _BATCH_SIZE / batch_size
    return AuditBudget(
        step_counts={count: max(round(fraction * steps[count]), _MIN_STEP_COUNT) for count in query_counts},
        batch_size=batch_size,
        test_count=_clip(max(image_count - last_count, last_count / 4), _TEST_COUNT_RANGE),
        perturbation_count=_clip(
            _PERTURBATION_MACS / (costs.tail_macs + _MACS_PER_FEATURE * costs.feature_size), _PERTURBATION_COUNT_RANGE
        ),
    )


def _clip(value: float, bounds: tuple[int, int]) -> int:
    return min(max(int(value), bounds[0]), bounds[1])
