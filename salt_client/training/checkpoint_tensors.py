"""Converts the states of a trainer and of early stopping to a checkpoint's named tensors, and back."""

from collections import defaultdict
from collections.abc import Mapping

import torch

from salt_client.evaluation.latency import STAGES
from salt_client.training.checkpoint_file import CheckpointMetadata, Tensors
from salt_client.training.early_stopping import EarlyStoppingState
from salt_client.training.trainer import TrainerState, TrainingCost
from salt_common.errors import InputError
from salt_common.utils.metrics import CallMetrics

_WEIGHTS_PREFIX = "learner/"
_BEST_WEIGHTS_PREFIX = "best/"
_OPTIMIZER_PREFIX = "optimiser{}/"
_TEACHER_LOGITS_KEY = "run/teacher"
_STEP_METRICS_KEY = "run/steps"
_SETUP_METRICS_KEY = "run/teaching"


def encode_state(trainer_state: TrainerState, best_weights: Tensors) -> Tensors:
    """Return the tensors of `trainer_state` and `best_weights` under their stored keys."""
    tensors = _add_prefix(_WEIGHTS_PREFIX, trainer_state["weights"]) | _add_prefix(_BEST_WEIGHTS_PREFIX, best_weights)
    for optimizer_index, optimizer_state in enumerate(trainer_state["optimizers"]):
        for parameter_index, parameter_state in optimizer_state.items():
            tensors |= _add_prefix(f"{_OPTIMIZER_PREFIX.format(optimizer_index)}{parameter_index}/", parameter_state)
    if trainer_state["teacher_logits"] is not None:
        tensors[_TEACHER_LOGITS_KEY] = torch.from_numpy(trainer_state["teacher_logits"])
    tensors[_STEP_METRICS_KEY] = _encode_metrics(trainer_state["cost"].step_metrics)
    tensors[_SETUP_METRICS_KEY] = _encode_metrics(trainer_state["cost"].setup_metrics)
    return tensors


def decode_state(
    tensors: Tensors, metadata: CheckpointMetadata, template: TrainerState, step_count: int
) -> tuple[TrainerState, EarlyStoppingState]:
    """Return the states that a checkpoint holds.

    Args:
        tensors: The checkpoint's tensors.
        metadata: The checkpoint's metadata.
        template: A trainer state with the expected shapes and dtypes.
        step_count: The expected number of completed steps.

    Raises:
        InputError: A tensor is missing, unexpected or malformed. Format 1 has no checksum that would detect this.
    """
    _validate_tensors(tensors, template, step_count)
    trainer_state: TrainerState = {
        "weights": _select_prefix(_WEIGHTS_PREFIX, tensors),
        "optimizers": [_decode_optimizer(tensors, index) for index in range(len(template["optimizers"]))],
        "teacher_logits": tensors[_TEACHER_LOGITS_KEY].numpy() if _TEACHER_LOGITS_KEY in tensors else None,
        "cost": TrainingCost(
            sample_count=metadata.samples,
            seconds=metadata.seconds,
            step_metrics=_decode_metrics(tensors[_STEP_METRICS_KEY]),
            setup_metrics=_decode_metrics(tensors[_SETUP_METRICS_KEY]),
        ),
    }
    best_weights = _select_prefix(_BEST_WEIGHTS_PREFIX, tensors)
    return trainer_state, {"history": list(metadata.history or ()), "best_weights": best_weights}


def _validate_tensors(tensors: Tensors, template: TrainerState, step_count: int) -> None:
    actual = _get_layout(tensors)
    expected = _get_layout(encode_state(template, template["weights"] if step_count else {}))
    setup_count = sum(tensors.get(_SETUP_METRICS_KEY, torch.empty(())).shape[:1])  # any number of rows is valid
    row_counts = {_STEP_METRICS_KEY: step_count, _SETUP_METRICS_KEY: setup_count}
    for key, row_count in row_counts.items():
        expected[key] = (torch.float64, (row_count, 2 + len(STAGES)) if row_count else (0,))
    for key in expected | actual:
        if actual.get(key) != expected.get(key):
            raise InputError(f"tensor {key!r} is {actual.get(key, 'absent')}, not {expected.get(key, 'absent')}")
    for key in row_counts:
        if not tensors[key].isfinite().all():
            raise InputError(f"tensor {key!r} has a timing or a byte count that is not finite")


def _get_layout(tensors: Tensors) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
    return {key: (tensor.dtype, tuple(tensor.shape)) for key, tensor in tensors.items()}


def _add_prefix(prefix: str, tensors: Mapping[str, torch.Tensor]) -> Tensors:
    return {prefix + key: tensor for key, tensor in tensors.items()}


def _select_prefix(prefix: str, tensors: Tensors) -> Tensors:
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def _decode_optimizer(tensors: Tensors, optimizer_index: int) -> dict[int, Tensors]:
    state: dict[int, Tensors] = {}
    for key, tensor in _select_prefix(_OPTIMIZER_PREFIX.format(optimizer_index), tensors).items():
        parameter_index, _, name = key.partition("/")
        state.setdefault(int(parameter_index), {})[name] = tensor
    return state


def _encode_metrics(calls: list[CallMetrics]) -> torch.Tensor:
    rows = [[call.bytes_up, call.bytes_down, *(call.seconds[stage] for stage in STAGES)] for call in calls]
    return torch.tensor(rows, dtype=torch.float64)


def _decode_metrics(table: torch.Tensor) -> list[CallMetrics]:
    return [
        CallMetrics(defaultdict(float, zip(STAGES, seconds, strict=True)), int(bytes_up), int(bytes_down))
        for bytes_up, bytes_down, *seconds in table.tolist()
    ]
