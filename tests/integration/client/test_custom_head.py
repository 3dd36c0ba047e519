"""Training and prediction with a head that is passed to `connect`."""

from dataclasses import replace

import pytest
import torch

import salt_client


@pytest.fixture(scope="module")
def dataset(degraded_digits):
    return degraded_digits.select(["0", "1", "7"])


def test_adapter_is_saved_with_the_head_that_it_was_trained_on(
    address, model, full_model, dataset, fast_recipe, tmp_path
):
    head = full_model.network[:5]
    with salt_client.connect(address, head=lambda images: head(-images.flip(2)), device="cpu") as custom_model:
        result = salt_client.train(custom_model, dataset, recipe=replace(fast_recipe, epochs=2))
        result.save(tmp_path / "adapter")
        adapter = salt_client.load_adapter(tmp_path / "adapter")
        accuracies = [salt_client.evaluate(client, dataset, adapter).accuracy for client in (custom_model, model)]
    assert result.accuracy.adapted > 0.8
    assert accuracies == pytest.approx([result.accuracy.adapted] * 2, abs=0.03)


def test_predictor_accepts_only_a_head_equivalent_to_the_adapters(address, full_model, training_result, dataset):
    head = full_model.network[:5]
    with salt_client.connect(address, head=head, device="cpu") as model:
        assert salt_client.evaluate(model, dataset, training_result.adapter).accuracy > 0.7
    with (
        salt_client.connect(address, head=lambda images: head(-images), device="cpu") as model,
        pytest.raises(salt_client.SaltError, match="another head"),
    ):
        salt_client.Predictor(model, training_result.adapter)


def test_head_that_cannot_be_exported_is_rejected_before_training(proxy, full_model, dataset, fast_recipe):
    def run_head(images):
        return full_model.network[:5](
            torch.frombuffer(bytearray((-images).numpy().tobytes()), dtype=images.dtype).view_as(images)
        )

    with (
        salt_client.connect(proxy.address, head=run_head, device="cpu") as model,
        pytest.raises(salt_client.SaltError, match="cannot be saved"),
    ):
        salt_client.train(model, dataset, recipe=replace(fast_recipe, epochs=1))
    assert not proxy.get_batches()
