import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import salt_client
from experiments.__main__ import app
from experiments.cells import PROFILES, Cell, build_studies
from experiments.estimates import estimate_accuracy
from experiments.measuring import measure
from experiments.methods import open_head
from experiments.results import Results, Source
from experiments.tables import render_tables
from salt_common.errors import InputError
from tests.support.commands import ROOT

SMOKE = PROFILES["smoke"]
DIGITS = Source(None, "digits")


def measure_cell(address, method, epochs=1, **conditions):
    profile = replace(SMOKE, epochs={"cifar10": epochs}, images=None)
    return measure(Cell(method, split="AfterBlock1", **conditions), profile, DIGITS, address)


def test_original_is_what_eval_gives_and_selection_beats_it_under_loss(address):
    with salt_client.connect(address, codecs=salt_client.EXACT) as model:
        expected = salt_client.evaluate(model, "digits", classes=list("01234"), loss_rate=0.75).accuracy
    assert measure_cell(address, "original", loss_rate=0.75)["accuracy"] == expected
    assert measure_cell(address, "selection", loss_rate=0.75)["accuracy"] > expected + 0.1


def test_tune_starts_from_the_served_head_and_retrain_does_not(model):
    images = torch.randn(4, *model.description.preprocessing.input_size)
    served = model.head(images)
    torch.testing.assert_close(open_head(None, "layer1", None).cpu()(images), served, atol=1e-3, rtol=1e-3)
    assert not torch.allclose(open_head(None, "layer1", 0).cpu()(images), served, atol=0.1)


def test_an_open_head_learns_through_the_server(address):
    result = measure_cell(address, "retrain", epochs=8)
    assert result["history"][0]["validation_accuracy"] < 0.6 < result["accuracy"]
    assert result["capped"]
    assert result["bytes_up"] == pytest.approx(result["samples"] * 4 * 32 * 8 * 8, rel=0.01)


def test_interval_is_students_for_several_trials_and_wilsons_for_one(tmp_path):
    results = Results(tmp_path / "results.json", SMOKE)
    trials = [Cell("tune", trial=n) for n in range(3)]
    for cell, accuracy in zip(trials, (0.5, 0.6, 0.7), strict=True):
        results.add_result(cell, {"accuracy": accuracy, "test_images": 100, "capped": accuracy == 0.7})
    several = estimate_accuracy(results, trials)
    one = estimate_accuracy(results, trials[:1])
    assert (several.low, several.high, several.is_epoch_limited) == pytest.approx((0.3516, 0.8484, True), abs=1e-4)
    assert (one.low, one.high, one.is_epoch_limited) == pytest.approx((0.4038, 0.5962, False), abs=1e-4)


def test_results_of_another_profile_or_other_data_are_not_mixed_in(full_model, tmp_path):
    path = tmp_path / "results.json"
    results = Results(path, SMOKE)
    results.register_source("cifar10", DIGITS)
    results.add_result(Cell("original"), {})
    np.savez(tmp_path / "other.npz", x_train=np.zeros((2, 8, 8), np.uint8), y_train=[0, 1])
    with pytest.raises(InputError, match="another profile"):
        Results(path, PROFILES["cpu"])
    with pytest.raises(InputError, match="another cifar10 data"):
        Results(path, SMOKE).register_source("cifar10", Source(None, str(tmp_path / "other.npz")))


def test_command_runs_only_the_missing_cells(address, tmp_path, monkeypatch):
    """The cells run in this process. The smoke profile in .ci/run covers the worker processes."""

    def run_cells(cells, profile, sources):
        return [(cell, measure(cell, profile, sources[cell.data], address)) for cell in cells]

    monkeypatch.setattr("experiments.workers.run_cells", run_cells)
    results = Results(tmp_path / "results.json", SMOKE)
    stored_result = {"accuracy": 0.123, "test_images": 9, "ssim": {"paper": 0.5}}
    for method in ("original", "selection", "default"):
        results.add_result(Cell(method, loss_rate=0.5, noise=1.0), stored_result)
    result = CliRunner().invoke(app, ["--profile", "smoke", "--only", "combined", "--out", str(tmp_path)])
    assert result.exit_code == 0, result.output
    assert "1 of 4 cells" in result.output
    *old, new = json.loads((tmp_path / "results.json").read_text())["cells"].values()
    assert old == [stored_result] * 3
    assert f"| SALT, residual | {100 * new['accuracy']:.1f}†" in (tmp_path / "tables.md").read_text()


def test_the_manual_has_the_tables_of_the_raw_results():
    results = Results(ROOT / "experiments/results/results.json", PROFILES["cpu"])
    tables = render_tables(results, build_studies(PROFILES["cpu"]))
    page = (ROOT / "docs/paper.md").read_text()
    rows = [line for line in tables.splitlines() if line.startswith("|")]
    assert len(rows) > 50
    assert not set(rows) - set(page.splitlines())
