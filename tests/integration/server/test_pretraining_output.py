"""`pretrain` loses no work to a full disk or to a second run."""

import shutil

import pytest

from salt_common.errors import InputError, SaltError
from salt_server.models import pretraining
from salt_server.models.loading import load_model


@pytest.fixture
def replace_training(monkeypatch):
    """Return a function that replaces the training loop, which takes seconds, with a callback."""
    return lambda callback: monkeypatch.setattr(pretraining, "_train_network", lambda *_, **__: callback())


@pytest.fixture
def full_directory(tmp_path, monkeypatch):
    """A directory whose file system reports no free space."""
    get_usage = shutil.disk_usage

    def get_usage_with_full_directory(path):
        return get_usage(path)._replace(free=0) if path.is_relative_to(tmp_path) else get_usage(path)

    monkeypatch.setattr(shutil, "disk_usage", get_usage_with_full_directory)
    return tmp_path


def test_insufficient_space_is_rejected_before_training(replace_training, full_directory):
    replace_training(lambda: pytest.fail("training started"))
    with pytest.raises(InputError, match=r"model needs [\d.]+ MB"):
        pretraining.pretrain(None, full_directory / "model")


def test_second_run_with_same_output_is_rejected(replace_training, tmp_path):
    def start_second_run():
        replace_training(lambda: pytest.fail("the second run started training"))
        with pytest.raises(InputError, match="in use by another run"):
            pretraining.pretrain(None, tmp_path / "model")

    replace_training(start_second_run)
    pretraining.pretrain(None, tmp_path / "model")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_model_is_recovered_when_output_becomes_unwritable(replace_training, tmp_path, monkeypatch):
    monkeypatch.setenv("SALT_CACHE", str(tmp_path))
    replace_training((tmp_path / "model").touch)
    with pytest.raises(SaltError) as error:
        pretraining.pretrain(None, tmp_path / "model")
    (recovered_directory,) = tmp_path.glob("salt-recovered-*/model")
    assert str(recovered_directory) in str(error.value)
    assert len(load_model(recovered_directory).classes) == 10


@pytest.mark.parametrize("is_directory", [True, False], ids=["full", "not_a_directory"])
def test_demo_model_loads_without_cache(is_directory, replace_training, full_directory, monkeypatch):
    cache_path = full_directory / "cache"
    if not is_directory:
        cache_path.touch()
    monkeypatch.setenv("SALT_CACHE", str(cache_path))
    replace_training(lambda: None)
    assert load_model().name == "demo-digits"
    assert not (cache_path / "models" / "demo-digits").exists()
