"""A user adds an attack with one class and one registration."""

from dataclasses import replace

import numpy as np
import pytest

import salt_client
from salt_client.auditing import reconstruction
from salt_client.auditing.attacks.base import ATTACKS
from salt_client.auditing.metrics import InferenceMetrics
from salt_client.auditing.threat_model import Requirement
from salt_client.reporting.text import print_audit
from salt_common.errors import InputError


@pytest.fixture(autouse=True)
def restore_registry():
    built_in_names = set(ATTACKS)
    yield
    for name in set(ATTACKS) - built_in_names:
        ATTACKS.unregister(name)


@pytest.fixture
def run_audit(model, training_result, degraded_digits):
    dataset = replace(
        degraded_digits, train=degraded_digits.train[np.arange(100)], test=degraded_digits.test[np.arange(20)]
    )
    return lambda: salt_client.audit(model, dataset, training_result.adapter, steps=1)


def test_custom_inversion_attack_appears_in_every_report(run_audit, tmp_path, capsys):
    @salt_client.register_attack("oracle")
    class OracleAttack(salt_client.Attack):
        title = "oracle that <reads> the targets"

        def run(self, context):
            return context.task.score(context.task.images[context.task.target_indices])

    result = run_audit()
    assert result.inversion["oracle"].ssim == pytest.approx(1)
    assert max(metrics.ssim for name, metrics in result.inversion.items() if name != "oracle") < 0.9
    assert result.worst_ssim == result.inversion["oracle"].ssim

    inversion = result.summary()["inversion"]
    assert inversion["oracle"]["ssim"] == inversion["worst_ssim"] == inversion["worst_single_transmission_ssim"]

    result.save(tmp_path / "audit.html")
    (row,) = [row for row in (tmp_path / "audit.html").read_text().split("<tr>") if "oracle that &lt;reads&gt;" in row]
    assert "<td>1.00</td>" in row
    assert row.count("<img") == 8

    print_audit(result)
    (line,) = [line for line in capsys.readouterr().out.splitlines() if OracleAttack.title in line]
    assert "1.00" in line


def test_custom_inference_attack_runs_only_with_its_requirements(run_audit):
    @salt_client.register_attack("constant")
    class ConstantLabelAttack(salt_client.Attack):
        title = "constant label"

        def run(self, context):
            return InferenceMetrics(accuracy=0.25, chance=0.1)

    @salt_client.register_attack("needs_attribute")
    class AttributeAttack(ConstantLabelAttack):
        requires = (Requirement.ATTRIBUTE,)

    result = run_audit()
    assert result.summary()["labels"]["constant"] == {"accuracy": 0.25, "chance": 0.1}
    assert "needs_attribute" not in result.attacks
    assert result.summary()["property"] is None


def test_attacks_share_decoders(run_audit, monkeypatch):
    @salt_client.register_attack("duplicate")
    class DuplicateAttack(salt_client.Attack):
        title = "the adapter-aware decoder again"

        def run(self, context):
            return context.task.invert(context.adapted)

    decoders = []
    train_decoder = reconstruction.train_decoder

    def record_decoder(*arguments):
        decoders.append(train_decoder(*arguments))
        return decoders[-1]

    monkeypatch.setattr(reconstruction, "train_decoder", record_decoder)
    result = run_audit()
    assert result.inversion["duplicate"] is result.inversion["knows_adapter"]
    # With no defense: unadapted, adapted, their concatenation, their difference, four levels of the sweep,
    # and those of wire and fora.
    assert len(decoders) == 10


def test_attack_that_returns_no_metrics_is_named_in_the_error(run_audit):
    @salt_client.register_attack("incomplete")
    class IncompleteAttack(salt_client.Attack):
        title = "returns images"

        def run(self, context):
            return context.task.images

    with pytest.raises(InputError, match="'incomplete' returned ndarray"):
        run_audit()


def test_built_in_name_cannot_be_registered_again():
    with pytest.raises(InputError, match="'paper' is already registered"):
        salt_client.register_attack("paper")(salt_client.Attack)
