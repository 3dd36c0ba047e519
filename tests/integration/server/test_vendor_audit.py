"""The vendor's audit copies and perturbs a tail, within a budget for any model."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from salt_common.data.dataset import Dataset, DataSplit
from salt_common.data.preprocessing import Preprocessing
from salt_common.errors import InputError
from salt_server.auditing import report, runner
from salt_server.auditing.budget import AuditBudget, ModelCosts, select_budget
from salt_server.auditing.extraction import EXTRACTION_ATTACKS
from salt_server.auditing.images import load_audit_images
from salt_server.auditing.queries import Queries
from salt_server.auditing.result import AuditResult, ExtractionCurve
from salt_server.cli import app
from tests.support.commands import assert_short_error, create_noise_images, run_command, write_images

CURVE = ExtractionCurve("logits", "predict", None, {4: 0.5, 16: 0.7, 64: 0.9, 256: 0.85}, 0.8)


def test_command_copies_the_tail_and_plots_the_agreement(model_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "select_budget", lambda *_: AuditBudget({4: 2, 64: 25}, 16, 100, 32))
    plot_path = tmp_path / "plot.svg"
    arguments = ["audit", "--model", str(model_directory), "--data", "digits", "--out", str(plot_path), "--json"]
    summary = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
    curves = summary["curves"]
    assert [curve["attack"] for curve in curves] == 3 * ["logits"] + 2 * ["gradients"]
    assert all(curve["agreement"]["64"] > 0.6 > curve["agreement"]["4"] for curve in curves)
    assert curves[0]["readout_accuracy"] > 0.9
    assert summary["perturbation"]["gradients"]["0.1"] > summary["perturbation"]["random"]["0.1"]
    assert len(ElementTree.parse(plot_path).findall("{*}polyline")) == len(curves)


def test_gradients_reveal_a_tail_on_tokens_that_few_logits_do_not():
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(16, 3, generator=generator)
    features = torch.randn(206, 2, 16, generator=generator)
    grad_output = torch.randn(206, 3, generator=generator)
    logits = features[:, 0] @ weights
    gradients = torch.stack([grad_output @ weights.T, torch.zeros(206, 16)], 1)
    queries = Queries(features, logits, grad_output, gradients).select_first(6)
    agreement = {}
    for name, attack_class in EXTRACTION_ATTACKS.items():
        network = attack_class().train_copy(queries, 30, 8, torch.device("cpu"), 0)
        agreement[name] = (network(features[6:]).argmax(1) == logits[6:].argmax(1)).float().mean()
    assert agreement["gradients"] > agreement["logits"] + 0.15


def test_query_count_is_interpolated_at_the_first_crossing():
    assert [CURVE.estimate_query_count(level) for level in (0.4, 0.6, 0.9, 0.95)] == [4, 8, 64, None]


def test_report_escapes_names_and_derives_the_quota(capsys):
    curves = (CURVE, replace(CURVE, attack="gradients", scope="train", agreement=dict.fromkeys(CURVE.agreement, 1.0)))
    result = AuditResult("<a>&\x1b", "layer1", "data", 10, 0.1, curves, 4, {"random": {0.1: 0.25}}, 1.0)
    report.print_result(result)
    output = capsys.readouterr().out
    assert "\x1b" not in output
    assert "--scope predict, 256 samples did not give" in output
    assert "--daily-quota below 4 / D" in output
    assert "<a>&" in "".join(ElementTree.fromstring(report.render_plot(result)).itertext())


def test_larger_model_gets_fewer_queries_unless_they_are_given():
    small_costs = ModelCosts(10**8, 10**7, 10**6, 3072, 4096)
    large_costs = ModelCosts(17 * 10**9, 4 * 10**9, 2 * 10**7, 150_528, 151_296)
    assert list(select_budget(small_costs, None).step_counts) == [4, 16, 64, 256, 1024, 4096]
    assert list(select_budget(large_costs, None).step_counts) == [4, 16, 64]
    assert list(select_budget(large_costs, 100).step_counts) == [4, 16, 64, 100]


def test_test_images_are_held_out_and_missing_queries_are_augmented():
    images = create_noise_images(40, 0, side=16)
    dataset = Dataset("noise", ("a",), DataSplit(images, np.zeros(40, np.int64)))
    queries, test = load_audit_images(dataset, Preprocessing((3, 16, 16)), 64, 100, np.random.default_rng(0))
    assert (len(queries), len(test)) == (64, 10)
    query_contents = {image.tobytes() for image in queries.images}
    assert len(query_contents) > 50
    assert not query_contents & {image.tobytes() for image in test.images}


def test_model_without_classes_is_refused(full_model, degraded_digits):
    with pytest.raises(InputError, match="embedding"):
        runner.run_audit(replace(full_model, returns_embedding=True), degraded_digits, runner.AuditConfig())


def test_invalid_input_gets_a_short_error(tmp_path):
    for name in "ab":
        write_images(tmp_path / name, create_noise_images(2, ord(name)))
    assert_short_error(run_command("salt-server", "audit", "--data", tmp_path, cwd=tmp_path), "4 images", "at least 32")
    process = run_command("salt-server", "audit", "--data", "digits", "--out", tmp_path / "missing" / "plot.svg")
    assert_short_error(process, "not a writable directory")
