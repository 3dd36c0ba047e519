"""Validates a trained adapter, and selects between it and the readout alone."""

from dataclasses import dataclass, replace

from salt_client.evaluation.calibration import fit_calibration
from salt_client.evaluation.evaluator import Evaluator
from salt_client.evaluation.predictions import Predictions
from salt_client.evaluation.significance import is_significantly_better
from salt_client.nn.adapters import Adapter
from salt_client.nn.remote_tail import as_batch_function
from salt_client.remote.readout import Readout
from salt_client.training.recipe import Recipe
from salt_client.training.trainer import TrainableModules
from salt_common.utils.typing import Floats


@dataclass(frozen=True)
class Candidate:
    """A model that a run can save.

    Attributes:
        readout: Its readout.
        adapter: Its adapter, if it has one.
        validation: Its held-out predictions of the validation images.
        logits: The logits of the validation images, followed by those of any training images of its readout.
    """

    readout: Readout
    adapter: Adapter | None
    validation: Predictions
    logits: Floats


def attach_adapter(evaluator: Evaluator, adapter: Adapter | None) -> Evaluator:
    """Return an evaluator that passes the features of `evaluator` through `adapter`, if there is one."""
    if adapter is None:
        return evaluator
    return replace(evaluator, adapt=as_batch_function(adapter.eval(), next(adapter.parameters()).device))


def validate_modules(evaluator: Evaluator, modules: TrainableModules, max_temperature: float) -> Candidate:
    """Score `modules` on the validation split, and calibrate the readout with a temperature up to `max_temperature`."""
    readout = modules.readout.to_readout()
    indices = evaluator.splits.validation
    logits = replace(attach_adapter(evaluator, modules.adapter), statistics=None).compute_readout_inputs(indices)
    predictions = evaluator.apply_readout(readout, logits, indices)
    temperature = predictions.fit_temperature(max_temperature)
    calibrated_readout = replace(readout, temperature=temperature)
    return Candidate(calibrated_readout, modules.adapter, predictions.scale_by_temperature(temperature), logits)


def calibrate_candidate(candidate: Candidate) -> Candidate:
    """Return `candidate` with the temperature that suits the validation images, which its adapter has not seen."""
    temperature, _ = fit_calibration(candidate.validation)
    readout = replace(candidate.readout, temperature=candidate.readout.temperature * temperature)
    return replace(candidate, readout=readout, validation=candidate.validation.scale_by_temperature(temperature))


def select_model(trained: Candidate, baseline: Candidate, recipe: Recipe) -> tuple[Candidate, str]:
    """Return the candidate to save, and a sentence that gives the reason."""
    metric_name = "balanced accuracy" if trained.validation.balanced else "accuracy"
    evidence = (
        f"{metric_name} on {len(trained.validation.labels):,} validation images is "
        f"{trained.validation.weighted_accuracy:.1%} with it and {baseline.validation.weighted_accuracy:.1%} without"
    )
    if not recipe.fallback_to_baseline:
        return trained, f"The {recipe.name} recipe always keeps its adapter: {evidence}."
    if recipe.decorrelation:
        return trained, f"The adapter was kept, because it decorrelates the features: {evidence}."
    if recipe.adversary_weight:
        return trained, f"The adapter was kept, because it was trained against an attacker: {evidence}."
    if is_significantly_better(trained.validation, baseline.validation):
        return trained, f"The adapter was kept: {evidence}."
    return baseline, f"Only the readout was kept, because the adapter showed no significant gain: {evidence}."
