"""Training and prediction under server failures, link failures and interruptions."""

import os
import random
import signal
import subprocess
import time
from dataclasses import replace

import numpy as np
import pytest

import salt_client
from salt_client.training.checkpoint import Checkpoint
from salt_common.errors import InputError, ModelMismatchError, UnreachableError
from tests.support.commands import assert_short_error, find_free_address, run_command, run_json
from tests.support.forking import ForkedCommand
from tests.support.replicas import FaultInjectingProxy, Replica

LOSSY_CHANNEL = salt_client.Channel(0.25)
FEATURES = np.ones((1, 32, 8, 8), np.float32)


@pytest.fixture
def replica(model_directory):
    with Replica(find_free_address(), "--model", model_directory, "--split", "layer1", "--device", "cpu") as started:
        yield started


def assert_same_run(actual, expected):
    np.testing.assert_equal(actual.adapter.weights, expected.adapter.weights)
    np.testing.assert_equal(actual.adapter.readout.weight, expected.adapter.readout.weight)
    assert (actual.history, actual.accuracy) == (expected.history, expected.accuracy)
    assert actual.latency.steps == expected.latency.steps
    assert actual.training.samples == pytest.approx(expected.training.samples, rel=0.05)  # the probes are random


def test_twenty_faults_do_not_change_the_result(replica, degraded_digits, fast_recipe, training_result, caplog):
    rng = random.Random(0)
    fault_steps = set(rng.sample(range(1, training_result.latency.steps), 20))
    injected_faults = []

    def inject_fault(stage, completed_count, _total_count):
        if stage == "Training" and completed_count in fault_steps:
            time.sleep(rng.uniform(0, 0.004))  # the concurrent steps advance meanwhile
            fault = (replica.kill, proxy.reset_connections, replica.drain)[len(injected_faults) % 3]
            injected_faults.append(fault)
            replica.wait_until_ready()
            fault()
            if fault != proxy.reset_connections:
                replica.start()

    with (
        FaultInjectingProxy(replica.address) as proxy,
        salt_client.connect(proxy.address, channel=LOSSY_CHANNEL) as model,
    ):
        result = salt_client.train(model, degraded_digits, recipe=fast_recipe, progress=inject_fault)
    assert len(injected_faults) == 20
    assert "Waiting" in caplog.text
    assert_same_run(result, training_result)


def test_unresponsive_link_is_detected(address, caplog):
    with FaultInjectingProxy(address) as proxy, salt_client.connect(proxy.address, retry_timeout=1) as model:
        proxy.drops_all_bytes = True
        with pytest.raises(UnreachableError, match="Gave up after 1 s"):
            model.tail_client.compute_logits(FEATURES)
    assert "does not answer" in caplog.text


def test_server_restart_with_another_model_is_detected(replica, model_directory):
    with salt_client.connect(replica.address) as model:
        replica.kill()
        replica.start("--model", model_directory, "--split", "maxpool")  # the features have the same shape there
        with pytest.raises(ModelMismatchError, match="maxpool"):
            model.tail_client.compute_logits(FEATURES)


@pytest.mark.parametrize("step", [3, 50])
def test_resumed_run_equals_an_uninterrupted_one(
    address, degraded_digits, fast_recipe, training_result, tmp_path, step
):
    def interrupt(stage, completed_count, _total_count):
        if (stage, completed_count) == ("Training", step):
            raise KeyboardInterrupt

    options = {"recipe": fast_recipe, "checkpoint": tmp_path / "run.checkpoint"}
    with salt_client.connect(address, channel=LOSSY_CHANNEL) as model:
        with pytest.raises(KeyboardInterrupt):
            salt_client.train(model, degraded_digits, progress=interrupt, **options)
        with pytest.raises(InputError, match="differs in seed"):
            salt_client.train(model, degraded_digits, seed=1, **options)
        with pytest.raises(InputError, match="differs in data"):
            salt_client.train(
                model, replace(degraded_digits, train=degraded_digits.train[np.arange(1, 600)]), **options
            )
        events = []
        resumed = salt_client.train(model, degraded_digits, progress=lambda *event: events.append(event[:2]), **options)
    assert (("Training", 1) in events) == (step == 3)
    assert_same_run(resumed, training_result)


def test_damaged_checkpoint_is_rejected(tmp_path):
    (tmp_path / "run.checkpoint").write_bytes(b"\x10" + bytes(40))
    with pytest.raises(InputError, match="damaged"):
        Checkpoint(tmp_path / "run.checkpoint")


def test_command_survives_ctrl_c_sigkill_and_a_lost_server(replica, training_result, tmp_path):
    output_directory = tmp_path / "adapter"
    training_result.save(output_directory)
    original_files = {path.name: path.read_bytes() for path in output_directory.iterdir()}
    options = [
        "--server",
        replica.address,
        "--classes",
        "3,5",
        "--epochs",
        "12",
        "--out",
        output_directory,
        "--overwrite",
        "--resume",
    ]
    arguments = ["train", *options, "--retry-timeout", "1"]
    for fault in (lambda: os.kill(process.pid, signal.SIGINT), lambda: process.kill(), replica.kill):
        with ForkedCommand("salt-client", arguments, stderr=subprocess.PIPE) as process:
            assert any(line.startswith("Training") for line in process.stderr)
            fault()
            stderr = process.stderr.read()
            assert process.wait(30) != 0
        assert "Traceback" not in stderr
        assert {path.name: path.read_bytes() for path in output_directory.iterdir()} == original_files
    assert all(phrase in stderr for phrase in ("Waiting", "--resume", "Gave up after 1 s"))

    assert_short_error(run_command("salt-client", "train", "--out", tmp_path / "adapter"), "--overwrite")
    replica.start()
    replica.wait_until_ready()
    assert run_json("train", *options)["training"]["epochs"] == 12
    assert [path.name for path in tmp_path.iterdir()] == ["adapter"]
