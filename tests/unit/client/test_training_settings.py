"""The automatic rules that turn a recipe into the settings of a run."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from salt_client import DEFAULT, PAPER, Channel
from salt_client.training.settings import Measurements, resolve_settings
from salt_common.errors import LimitError

MODEL_INFO = SimpleNamespace(feature_shape=(16, 8, 8), feature_norm=32.0, max_batch=256)  # an RMS of 1


def resolve_for_channel(recipe, **channel_options):
    return resolve_settings(recipe, Channel(**channel_options), MODEL_INFO, 1000, Measurements(), seed=0)


@pytest.mark.parametrize("channel_options", [{}, {"loss_rate": 0.75}, {"noise": 4.0}])
def test_no_rule_changes_the_paper_recipe(channel_options):
    settings = resolve_for_channel(PAPER, **channel_options)
    changed_names = {name for name, value in vars(PAPER).items() if getattr(settings, name) != value}
    assert changed_names == {"distillation_weight"}  # unused without a readout
    assert not (settings.view_count or settings.cut_mix or settings.balance_classes or settings.surrogate_schedule)


@pytest.mark.parametrize("scalar_type", [np.float32, np.float64])
@pytest.mark.parametrize("noise", [1.0, 4.0])
def test_numpy_scalars_give_the_same_settings_as_floats(scalar_type, noise):
    settings = resolve_for_channel(DEFAULT, loss_rate=scalar_type(0.75), noise=scalar_type(noise))
    assert settings == resolve_for_channel(DEFAULT, loss_rate=0.75, noise=noise)


def test_explicit_values_are_kept():
    settings = resolve_for_channel(replace(DEFAULT, epochs=7, batch_size=9, learning_rate=0.5))
    assert (settings.epochs, settings.batch_size, settings.learning_rate) == (7, 9, 0.5)


@pytest.mark.parametrize(("epochs", "max_transmissions", "expected"), [(None, 1, 1), (20, 6, 6), (2, 6, 2)])
def test_noise_limits_epochs_and_disables_the_teacher_pass(epochs, max_transmissions, expected):
    settings = resolve_for_channel(replace(DEFAULT, epochs=epochs, max_transmissions=max_transmissions), noise=1.0)
    assert settings.epochs == expected
    assert settings.distillation_weight == 0


def test_batch_size_above_the_server_limit_is_rejected():
    with pytest.raises(LimitError, match=r"batch_size must be at most 256 .* got 257"):
        resolve_for_channel(replace(DEFAULT, batch_size=257))
