"""Runs every registered attack against a model, with no server and no network."""

import math
import time
from dataclasses import dataclass

import numpy as np
import torch
from sklearn.linear_model import RidgeClassifierCV

from salt_common.data.dataset import Dataset
from salt_common.errors import InputError
from salt_common.nn.devices import configure_malloc, select_device
from salt_common.utils.progress import Progress, ignore_progress
from salt_common.utils.typing import Floats, Indices
from salt_server.auditing.budget import AuditBudget, ModelCosts, select_budget
from salt_server.auditing.copy_network import TailCopy, count_copy_macs
from salt_server.auditing.extraction import EXTRACTION_ATTACKS
from salt_server.auditing.images import check_image_count, load_audit_images
from salt_server.auditing.perturbation import PERTURBATION_ATTACKS, PerturbationContext
from salt_server.auditing.queries import AuditedModel, Queries, sample_grad_output
from salt_server.auditing.result import AuditResult, ExtractionCurve
from salt_server.models.model import Model
from salt_server.output_defenses import OUTPUT_DEFENSES, create_output_defense
from salt_server.partitioning.partition import extract_head
from salt_server.runtime.split_builder import SplitBuilder

RELATIVE_NORMS = (0.01, 0.03, 0.1)

_MAX_QUERY_BYTES = 16 << 30
_EVALUATION_BATCH_SIZE = 64
_RIDGE_PENALTIES = np.logspace(-2, 5, 8)


@dataclass(frozen=True)
class AuditConfig:
    """The options of an audit.

    Attributes:
        split: The last module of the head, or None for the default split point.
        max_query_count: The largest number of queries, or None to derive it from the model's cost.
        seed: The seed of all randomness.
        device: The torch device of the tail and the copies, or None to select one.
    """

    split: str | None = None
    max_query_count: int | None = None
    seed: int = 0
    device: str | None = None


@dataclass(frozen=True)
class _Observations:
    queries: Queries
    query_labels: Indices
    test_features: torch.Tensor
    test_logits: torch.Tensor
    test_labels: Indices


def run_audit(model: Model, dataset: Dataset, config: AuditConfig, progress: Progress = ignore_progress) -> AuditResult:
    """Copy and perturb the tail of `model` as a device with the images of `dataset` could.

    Raises:
        InputError: The model has no classes or cannot be split, `dataset` is too small, or the queries need too much
            memory.
    """
    start_time = time.perf_counter()
    check_image_count(dataset)
    if model.returns_embedding:
        raise InputError(f"{model.name} returns an embedding, so it has no classes to agree on. Audit a classifier.")
    configure_malloc()
    device = select_device(config.device)
    builder = SplitBuilder(model, config.split, device, fp32=True)
    split_point = builder.split_points[-1]
    budget = _select_model_budget(builder, model, config.max_query_count)
    head = extract_head(builder.traced, split_point)
    audited_model = AuditedModel(head, builder.build_split(split_point.name), model.preprocessing)

    rng = np.random.default_rng(config.seed)
    generator = torch.Generator().manual_seed(config.seed)
    images, test_images = load_audit_images(
        dataset, model.preprocessing, max(budget.step_counts), budget.test_count, rng
    )
    features = audited_model.compute_features(images.images, lambda *counts: progress("Sending queries", *counts))
    queries = audited_model.send_queries(features, lambda logits, _: sample_grad_output(logits, generator))
    test_features = audited_model.compute_features(test_images.images, lambda *counts: progress("Testing", *counts))
    test_logits = audited_model.compute_logits(test_features)
    observations = _Observations(queries, images.labels, test_features, test_logits, test_images.labels)
    curves, logit_copy = _measure_extraction(observations, budget, device, config.seed, progress)

    predictions = test_logits.argmax(1)
    rows = slice(budget.perturbation_count)
    context = PerturbationContext(audited_model, logit_copy, test_features[rows], predictions[rows], generator)
    return AuditResult(
        model=model.name,
        split=split_point.name,
        data=dataset.name,
        test_images=len(predictions),
        majority_agreement=int(predictions.bincount().max()) / len(predictions),
        curves=tuple(curves),
        perturbed_images=len(context.features),
        perturbation=_measure_perturbation(context, progress),
        seconds=time.perf_counter() - start_time,
    )


def _select_model_budget(builder: SplitBuilder, model: Model, max_query_count: int | None) -> AuditBudget:
    split_point = builder.split_points[-1]
    costs = ModelCosts(
        total_macs=builder.traced.total_macs,
        tail_macs=builder.traced.total_macs - split_point.head_macs,
        copy_macs=count_copy_macs(split_point.feature_shape, builder.traced.example_logits.shape[1]),
        input_size=math.prod(model.preprocessing.input_size),
        feature_size=math.prod(split_point.feature_shape),
    )
    # A query stores its pixels, its features, and its gradient with and without a defense.
    query_limit = _MAX_QUERY_BYTES // (costs.input_size + 3 * 4 * costs.feature_size)
    if max_query_count and max_query_count > query_limit:
        raise InputError(
            f"--queries {max_query_count} needs over {_MAX_QUERY_BYTES >> 30} GiB of memory at {split_point.name}. "
            f"Give at most {query_limit}."
        )
    return select_budget(costs, max_query_count)


def _measure_extraction(
    observations: _Observations, budget: AuditBudget, device: torch.device, seed: int, progress: Progress
) -> tuple[list[ExtractionCurve], TailCopy]:
    """Return the curve of each attack with no defense and with each one, and the last copy of the first curve."""
    cases = [
        (name, key)
        for name, attack_class in EXTRACTION_ATTACKS.items()
        for key in (None, *(key for key, defense in OUTPUT_DEFENSES.items() if defense.output == attack_class.output))
    ]
    curves = []
    copies = []
    completed_steps = 0
    for name, key in cases:
        attack = EXTRACTION_ATTACKS[name]()
        queries = observations.queries
        test_logits = observations.test_logits.numpy()
        options = None
        if key:
            setting = OUTPUT_DEFENSES[key].select_audit_setting(queries.logits.numpy())
            options = f"--{key.replace('_', '-')}" + ("" if setting is True else f" {setting:g}")
            defense = create_output_defense(key, setting)
            queries = queries.apply_defense(defense)
            test_logits = defense.apply(test_logits) if defense.output == "logits" else test_logits
        agreement = {}
        for query_count, step_count in budget.step_counts.items():
            network = attack.train_copy(queries.select_first(query_count), step_count, budget.batch_size, device, seed)
            agreement[query_count] = _measure_agreement(network, observations, device)
            completed_steps += step_count
            progress("Training copies", completed_steps, len(cases) * sum(budget.step_counts.values()))
        accuracy = None
        if attack.output == "logits":
            accuracy = _measure_readout_accuracy(queries.logits.numpy(), test_logits, observations)
        curves.append(ExtractionCurve(name, attack.scope, options, agreement, accuracy))
        copies.append(network)
    return curves, copies[0]


def _measure_agreement(network: TailCopy, observations: _Observations, device: torch.device) -> float:
    batches = observations.test_features.split(_EVALUATION_BATCH_SIZE)
    predictions = torch.cat([network(batch.to(device)).argmax(1).cpu() for batch in batches])
    return _compute_fraction(predictions == observations.test_logits.argmax(1))


def _measure_readout_accuracy(logits: Floats, test_logits: Floats, observations: _Observations) -> float | None:
    if len(np.unique(observations.query_labels)) < 2:
        return None
    readout = RidgeClassifierCV(_RIDGE_PENALTIES).fit(logits.astype(np.float64), observations.query_labels)
    return float(readout.score(test_logits.astype(np.float64), observations.test_labels))


def _measure_perturbation(context: PerturbationContext, progress: Progress) -> dict[str, dict[float, float]]:
    fractions: dict[str, dict[float, float]] = {}
    for number, (name, attack_class) in enumerate(PERTURBATION_ATTACKS.items(), start=1):
        fractions[name] = {}
        for relative_norm in RELATIVE_NORMS:
            logits = context.model.compute_logits(attack_class().perturb_features(context, relative_norm))
            fractions[name][relative_norm] = _compute_fraction(logits.argmax(1) != context.predictions)
        progress("Perturbing features", number, len(PERTURBATION_ATTACKS))
    return fractions


def _compute_fraction(mask: torch.Tensor) -> float:
    return int(mask.sum()) / len(mask)
