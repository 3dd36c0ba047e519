"""The `salt-client` commands, run as processes."""

import json
import os
import re
import socket
import subprocess
import sys

import pytest
import typer

from salt_client.cli import app
from salt_common.data.loading import load_dataset
from tests.support.commands import assert_short_error, run_command, run_json, write_images


def test_train_eval_predict_on_class_directories(address, tmp_path):
    digits = load_dataset("digits").train
    for label, name in ((0, "round [red]"), (1, "tall")):
        write_images(tmp_path / "data" / name, digits.images[digits.labels == label][:30])
    options = {"cwd": tmp_path, "env": os.environ | {"SALT_SERVER": address, "http_proxy": "http://127.0.0.1:1"}}
    summary = run_json("train", "--data", "data", "--epochs", 2, "--loss-rate", 0.5, **options)
    assert summary["accuracy"]["original"] is None
    assert summary["training"].keys() >= {"samples", "seconds", "epochs", "bytes_up", "bytes_down"}
    assert "round [red]" in (tmp_path / "adapter/report.html").read_text()

    evaluation = run_json("eval", "--data", "data", "--adapter", "adapter", **options)
    assert (evaluation["accuracy"], evaluation["samples"]) == (summary["accuracy"]["adapted"], 12)

    process = run_command(
        "salt-client", "predict", "--adapter", "adapter", "--json", "data/tall", "gone.png", **options
    )
    *predictions, failure = map(json.loads, process.stdout.splitlines())
    assert [prediction["label"] for prediction in predictions].count("tall") >= 28
    assert predictions[0].keys() >= {"path", "probability", "milliseconds"}
    assert (failure["path"], process.returncode) == ("gone.png", 1)
    assert "does not exist" in failure["error"]


def test_train_defaults_to_the_sample_data_and_prints_a_summary(address, tmp_path):
    (tmp_path / "adapter").mkdir()
    server = address.replace("127.0.0.1", "localhost")
    process = run_command("salt-client", "train", "--server", server, "--epochs", 1, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert "sample data" in process.stderr
    assert len(re.findall(r"^Epoch 1\b", process.stderr, re.MULTILINE)) == process.stderr.count("Training...") == 1
    percentages = dict(re.findall(r"^ *(\w+) .*?([\d.]+)%", process.stdout, re.MULTILINE))
    assert min(float(percentages[name]) for name in ("original", "untrained", "adapted")) > 95
    class_percentages = [float(percentages[digit]) for digit in "0123456789"]
    assert float(percentages["Balanced"]) == pytest.approx(sum(class_percentages) / 10, abs=0.1)
    for text in ("readout only", "MB up", "p95", "Saved in adapter-2"):
        assert text in process.stdout


def test_unreachable_server_gets_a_short_error():
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        process = run_command(
            "salt-client", "predict", "--server", f"127.0.0.1:{unused_socket.getsockname()[1]}", "a.png"
        )
    assert_short_error(process, "No server", "salt-server serve")


@pytest.mark.parametrize(
    ("arguments", "expected_phrases"),
    [
        (["--data", "digits", "--classes", "1,cat"], ["'cat'", "Choose from: 0, 1"]),
        (["--data", "."], ["no images", "directory for each class"]),
        (["--data", "digits", "--adapter", "."], ["not an adapter", "salt-client train"]),
    ],
)
def test_bad_input_gets_a_short_error(address, tmp_path, arguments, expected_phrases):
    assert_short_error(
        run_command("salt-client", "eval", "--server", address, *arguments, cwd=tmp_path), *expected_phrases
    )


@pytest.mark.parametrize("command", ["train", "eval", "predict", "latency", "audit"])
def test_commands_share_the_connection_options(command):
    flags = {flag for option in typer.main.get_command(app).commands[command].params for flag in option.opts}
    assert flags >= {"--server", "--insecure", "--pace", "--retry-timeout", "--device"}


@pytest.mark.parametrize("package", ["salt_client", "salt_server"])
def test_help_imports_nothing_heavy(package):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", package, "--help"], capture_output=True, text=True
    )
    assert "Usage" in process.stdout
    assert not {"torch", "numpy", "grpc"} & {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
