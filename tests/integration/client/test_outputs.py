"""The outputs of `train` and `export`: no lost work, and no access for other users."""

import errno
import json
import os
import shutil
import stat
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from typer.testing import CliRunner

import salt_client
from salt_client.artifacts.serialization import save_adapter
from salt_client.cli import app
from salt_common.data.dataset import DataSplit
from salt_common.data.loading import load_dataset
from salt_common.errors import InputError, SaltError
from tests.support.commands import assert_short_error, run_command, run_json
from tests.support.resource_limits import limit_file_size


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.fixture(autouse=True)
def default_umask():
    original_umask = os.umask(0o022)
    yield
    os.umask(original_umask)


@pytest.fixture(scope="module")
def data_path(tmp_path_factory):
    """Sixty digits of two classes, with no test split."""
    images = load_dataset(None, ["3", "5"]).train
    path = tmp_path_factory.mktemp("data") / "digits.npz"
    np.savez(path, x_train=images.images[:60], y_train=images.labels[:60])
    return path


@pytest.fixture
def run_train(address, data_path, tmp_path, monkeypatch):
    """Run the `train` command in this process and in `tmp_path`, and return its JSON. Errors propagate.

    `on_step` is called once, after the first training step, when the first checkpoint exists.
    """
    monkeypatch.chdir(tmp_path)
    original_train = salt_client.train

    def run_train_command(*arguments, data=data_path, on_step=None):
        callbacks = [on_step] if on_step else []

        def report_progress(stage, completed, total):
            if stage == "Training" and callbacks:
                callbacks.pop()()

        def train_with_callback(model, data, **options):
            recipe = replace(options["recipe"], transform=False, width=4, normalize_contrast=False)
            return original_train(model, data, **options | {"recipe": recipe, "progress": report_progress})

        options = ["train", "--server", address, "--data", data, "--epochs", 1, "--json", *arguments]
        with monkeypatch.context() as patch:
            patch.setattr(salt_client, "train", train_with_callback)
            result = CliRunner().invoke(app, list(map(str, options)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    return run_train_command


@pytest.fixture
def interrupt_train(run_train):
    """Run `train` until it has written a checkpoint."""

    def raise_error():
        raise SaltError("injected fault")

    def run_until_checkpoint(*arguments):
        with pytest.raises(SaltError, match="injected fault"):
            run_train(*arguments, on_step=raise_error)

    return run_until_checkpoint


def test_overwrite_keeps_checkpoint_until_its_replacement_exists(run_train, interrupt_train, tmp_path):
    interrupt_train()
    checkpoint_path = tmp_path / "adapter.checkpoint"
    original_content = checkpoint_path.read_bytes()
    with pytest.raises(InputError, match="typo"):
        run_train("--overwrite", data="typo")
    assert list_names(tmp_path) == ["adapter.checkpoint"]
    assert checkpoint_path.read_bytes() == original_content

    run_train("--overwrite", "--seed", 1)  # a resumed run would reject another seed
    assert list_names(tmp_path) == ["adapter"]


def test_concurrent_runs_reserve_separate_directories(run_train, tmp_path, monkeypatch):
    original_connect = salt_client.connect
    summaries = []

    def connect_after_second_run(*arguments, **options):
        """The first run has chosen its directory here, and has written nothing yet."""
        monkeypatch.setattr(salt_client, "connect", original_connect)
        summaries.append(run_train("--seed", 1))
        return original_connect(*arguments, **options)

    monkeypatch.setattr(salt_client, "connect", connect_after_second_run)
    summaries.append(run_train())
    assert [summary["adapter"] for summary in summaries] == ["adapter-2", "adapter"]
    assert list_names(tmp_path) == ["adapter", "adapter-2"]


def test_running_job_locks_its_directory_and_checkpoint(run_train, model, data_path, tmp_path):
    train_with_api = salt_client.train  # `run_train` patches this attribute

    def start_conflicting_runs():
        for arguments in (["--out", tmp_path / "adapter", "--overwrite"], ["--overwrite"], ["--resume"]):
            with pytest.raises(InputError, match="in use by another run"):
                run_train(*arguments)
        with pytest.raises(InputError, match="in use by another run"):
            train_with_api(model, data_path, checkpoint="adapter.checkpoint")

    run_train("--out", "adapter", on_step=start_conflicting_runs)
    assert list_names(tmp_path) == ["adapter"]


def test_resume_without_out_continues_latest_interrupted_run(run_train, interrupt_train, tmp_path):
    interrupt_train("--seed", 1)
    interrupt_train("--seed", 2)
    os.utime(tmp_path / "adapter.checkpoint", (0, 0))
    with pytest.raises(InputError, match=r"adapter-2\.checkpoint is from a run that differs in seed"):
        run_train("--resume", "--seed", 1)
    assert run_train("--resume", "--seed", 2)["adapter"] == "adapter-2"
    assert list_names(tmp_path) == ["adapter-2", "adapter.checkpoint"]


def test_insufficient_space_is_rejected_before_training(run_train, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(InputError, match=r"adapter needs [\d.]+ MB, but .* has 0\.1 MB free"):
        run_train(on_step=lambda: pytest.fail("training started"))
    assert list_names(tmp_path) == []


@pytest.mark.skipif(not hasattr(os, "posix_fallocate"), reason="space is reserved with posix_fallocate")
def test_failed_reservation_is_rejected_before_training(run_train):
    with limit_file_size(1 << 20), pytest.raises(InputError, match=r"adapter needs .* File too large"):
        run_train(on_step=lambda: pytest.fail("training started"))


@pytest.fixture
def fill_disk(monkeypatch):
    """Return a function that makes saving an adapter under the given directory fail with ENOSPC."""

    def fail_saves_under(full_directory):
        def save(adapter, directory, **options):
            if Path(directory).resolve().is_relative_to(full_directory):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(directory))
            save_adapter(adapter, directory, **options)

        monkeypatch.setattr("salt_client.api.save_adapter", save)

    return fail_saves_under


def test_result_is_recovered_when_disk_fills_during_training(run_train, fill_disk, tmp_path):
    with pytest.raises(SaltError, match="Cannot write adapter: No space left") as error:
        run_train(on_step=lambda: fill_disk(tmp_path))
    (recovered_directory,) = Path(os.environ["SALT_CACHE"]).glob("salt-recovered-*/adapter")
    assert str(recovered_directory) in str(error.value)
    assert len(salt_client.load_adapter(recovered_directory).classes) == 2
    assert (recovered_directory / "report.html").exists()
    shutil.rmtree(recovered_directory.parent)


def test_result_is_recovered_from_checkpoint_when_all_disks_are_full(run_train, fill_disk, tmp_path):
    with pytest.raises(OSError, match="No space left"):
        run_train(on_step=lambda: fill_disk(Path("/")))
    assert not [*Path(os.environ["SALT_CACHE"]).glob("salt-recovered-*")]
    fill_disk(tmp_path / "unused")
    summary = run_train("--resume", on_step=lambda: pytest.fail("a finished epoch was repeated"))
    assert summary["training"]["epochs"] == 1


def test_failed_write_names_its_file(training_result, tmp_path):
    with limit_file_size(1000), pytest.raises(OSError, match="too large") as error:
        training_result.save(tmp_path / "adapter")
    assert error.value.filename == str(tmp_path / "adapter" / "adapter.safetensors")
    assert list_names(tmp_path) == []


def test_adapter_and_checkpoint_are_owner_only(run_train, interrupt_train, tmp_path):
    checkpoint_path = tmp_path / "adapter.checkpoint"
    checkpoint_path.touch(0o644)
    interrupt_train("--overwrite")
    assert get_mode(checkpoint_path) == 0o600

    (tmp_path / "adapter").mkdir(0o755)
    run_train("--resume")
    assert get_mode(tmp_path / "adapter") == 0o700
    assert {get_mode(path) for path in (tmp_path / "adapter").iterdir()} == {0o600}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can write another user's directory")
def test_overwrite_by_root_keeps_owner(training_result, tmp_path):
    training_result.save(tmp_path / "adapter")
    os.chown(tmp_path / "adapter", 10001, 10001)
    training_result.save(tmp_path / "adapter", overwrite=True)
    assert {path.stat().st_uid for path in tmp_path.rglob("*")} == {10001}


@pytest.fixture(scope="module")
def export_directory(training_result, tmp_path_factory):
    """The output of the `export` command, with its source `adapter` beside it."""
    directory = tmp_path_factory.mktemp("export")
    training_result.save(directory / "adapter")
    process = run_command("salt-client", "export", "--adapter", "adapter", "--out", "exported", cwd=directory)
    assert (process.returncode, process.stdout) == (0, "Wrote exported.\n"), process.stderr
    return directory / "exported"


def test_export_command_writes_onnx_and_refuses_to_replace_it(export_directory):
    assert list_names(export_directory) == ["adapter.json", "adapter.onnx", "adapter.safetensors", "head.onnx"]
    options = ("--adapter", "adapter", "--out", "exported")
    assert_short_error(run_command("salt-client", "export", *options, cwd=export_directory.parent), "--overwrite")


def test_export_contains_no_image_digests(export_directory, training_result):
    content = b"".join(path.read_bytes() for path in export_directory.iterdir())
    assert len(training_result.adapter.training_digests) > 100
    assert not [digest for digest in training_result.adapter.training_digests if digest.tobytes() in content]
    assert "trained_on" not in safetensors.numpy.load_file(export_directory / "adapter.safetensors")


def test_export_is_readable_by_service_user(training_result, tmp_path):
    readout_only = replace(training_result.adapter, architecture=None, weights={})
    salt_client.export(readout_only, tmp_path / "exported")
    assert get_mode(tmp_path / "exported") == 0o755
    assert {get_mode(path) for path in (tmp_path / "exported").iterdir()} == {0o644}


def test_eval_reports_that_export_cannot_exclude_training_images(export_directory, address, model, training_result):
    options = ("eval", "--server", address, "--data", "digits", "--classes", "3,5", "--adapter", export_directory)
    assert run_json(*options)["training_images_excluded"] is False
    assert "cannot check whether these images were trained on" in run_command("salt-client", *options).stdout
    evaluation = salt_client.evaluate(model, "digits", training_result.adapter, classes=["3", "5"])
    assert evaluation.training_images_excluded is True


@pytest.fixture
def run_audit(model, training_result, degraded_digits):
    """Audit `adapter` on a test split of eight training images and eight unseen ones."""
    splits = (degraded_digits.train, degraded_digits.test)
    test = DataSplit(*(np.concatenate([getattr(split, name)[:8] for split in splits]) for name in ("images", "labels")))
    dataset = replace(degraded_digits, train=degraded_digits.train[np.arange(8, 200)], test=test)
    return lambda adapter: salt_client.audit(model, dataset, adapter, steps=1)


def test_audit_excludes_training_images_and_writes_owner_only_report(run_audit, training_result, tmp_path):
    result = run_audit(training_result.adapter)
    assert (result.images["test"], result.summary()["training_images_excluded"]) == (8, True)
    (tmp_path / "audit.html").touch(0o644)
    result.save(tmp_path / "audit.html")
    assert get_mode(tmp_path / "audit.html") == 0o600


def test_audit_reports_that_export_cannot_exclude_training_images(run_audit, export_directory):
    result = run_audit(salt_client.load_adapter(export_directory))
    assert (result.images["test"], result.summary()["training_images_excluded"]) == (16, False)
