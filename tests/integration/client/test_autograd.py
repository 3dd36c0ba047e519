"""Compares training through a real socket with the same training in one process."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import salt_client
from salt_client import EXACT, Channel
from salt_common.channel.drop_pattern import DropPattern
from salt_common.errors import InputError, LimitError
from salt_common.protocol.generated import tail_pb2 as pb
from salt_server.app import Server
from salt_server.config import ServerConfig
from salt_server.scheduling.graph_cache import GraphCache


def apply_drops(channel, seed, direction, tensor):
    """Return `tensor` with the simulated drops of one direction."""
    pattern_seed = int(np.random.SeedSequence(seed).generate_state(2, np.uint64)[direction])
    mask = DropPattern((channel.loss_rate,), pattern_seed, False).compute_mask((len(tensor), tensor[0].numel()))
    mask = torch.from_numpy(mask).float()
    return tensor * (mask / mask.mean(1, keepdim=True) if channel.rescale else mask).view_as(tensor)


@pytest.fixture
def batch(model, degraded_digits):
    return model.preprocess(degraded_digits.train.images[:16]), torch.from_numpy(degraded_digits.train.labels[:16])


@pytest.mark.parametrize("backward_input", ["graph_id", "labels"])
@pytest.mark.parametrize("channel", [Channel(), Channel(0.5), Channel(0.5, rescale=False)], ids=str)
@pytest.mark.parametrize("adapter_class", [salt_client.ResidualAdapter, salt_client.InsertionAdapter])
def test_remote_training_matches_local_autograd(address, full_model, batch, backward_input, channel, adapter_class):
    images, labels = batch
    head = full_model.network[:5]
    tail = full_model.network[5:]
    torch.manual_seed(0)
    with salt_client.connect(address, channel=channel, codecs=EXACT) as model:
        remote = adapter_class(model.feature_shape, body="paper")
        local = copy.deepcopy(remote)
        initial_state = copy.deepcopy(remote.state_dict())
        optimizers = [torch.optim.SGD(adapter.parameters(), 0.002, momentum=0.9) for adapter in (remote, local)]
        for step in range(4):
            remote_features = remote(model.head(images))
            local_features = local(head(images))
            remote_features.retain_grad()
            local_features.retain_grad()
            transmitted = local_features.clone()
            transmitted.register_hook(lambda gradient, step=step: apply_drops(channel, step, 1, gradient))
            logits = tail(apply_drops(channel, step, 0, transmitted))
            if backward_input == "graph_id":
                remote_logits = model.tail(remote_features, seed=step)
                torch.testing.assert_close(remote_logits, logits, atol=2e-3, rtol=0)
                loss = F.cross_entropy(remote_logits, labels)
            else:
                loss = model.tail.cross_entropy(remote_features, labels, seed=step)
            torch.testing.assert_close(loss, F.cross_entropy(logits, labels), atol=1e-4, rtol=1e-4)
            (2 * loss + 2 * F.cross_entropy(logits, labels)).backward()
            assert (remote_features.grad - local_features.grad).norm() < 5e-3 * local_features.grad.norm()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    torch.testing.assert_close(remote.state_dict(), local.state_dict(), atol=1e-5, rtol=1e-4)
    assert (remote.body[0].weight - initial_state["body.0.weight"]).abs().max() > 1e-4


def test_head_and_tail_do_not_change(address, served_model, batch, degraded_digits, fast_recipe):
    def copy_weights():
        return [
            copy.deepcopy(executor.network.state_dict())
            for executor in (served_model.tail.exact_executor, served_model.tail.fast_executor)
        ]

    with salt_client.connect(address, codecs=EXACT) as model:
        before = copy_weights(), model.head(batch[0]), model.tail(model.head(batch[0]))
        for recipe in (fast_recipe, salt_client.PAPER):
            salt_client.train(model, degraded_digits, classes=["1", "7"], recipe=replace(recipe, epochs=2))
        torch.testing.assert_close(
            (copy_weights(), model.head(batch[0]), model.tail(model.head(batch[0]))), before, atol=0, rtol=0
        )


def test_compact_codecs_differ_from_exact_but_correlate_with_it(address, batch):
    results = []
    for codecs in (EXACT, salt_client.COMPACT):
        with salt_client.connect(address, codecs=codecs) as model:
            features = model.head(batch[0]).requires_grad_()
            F.cross_entropy(model.tail(features), batch[1]).backward()
            results.append((features.grad.flatten(), model.tail.meter.bytes_up + model.tail.meter.bytes_down))
    (exact, exact_bytes), (compact, compact_bytes) = results
    assert 0.3 < F.cosine_similarity(exact, compact, dim=0) < 0.95
    assert exact_bytes > 16 * compact_bytes


def test_default_codecs_give_gradients_close_to_autograd(model, full_model, batch):
    features = model.head(batch[0]).requires_grad_()
    (actual,) = torch.autograd.grad(F.cross_entropy(model.tail(features), batch[1]), features)
    (expected,) = torch.autograd.grad(F.cross_entropy(full_model.network[5:](features), batch[1]), features)
    assert F.cosine_similarity(actual.flatten(), expected.flatten(), dim=0) > 0.99  # the server may compute in bf16
    assert actual.norm().item() == pytest.approx(expected.norm().item(), rel=0.02)


def test_train_keeps_one_bit_gradients(proxy, fast_recipe):
    with salt_client.connect(proxy.address) as model:
        salt_client.train(model, classes=["1", "7"], recipe=replace(fast_recipe, epochs=1, check_gradients=False))
    encodings = {request.gradient_codec.encoding for request in proxy.requests if hasattr(request, "gradient_codec")}
    assert encodings == {pb.ENCODING_INT1}


def test_evicted_graph_costs_only_a_second_upload(served_model, model, batch, monkeypatch):
    def compute_gradient(connected):
        features = connected.head(batch[0]).requires_grad_()
        connected.tail(features).square().sum().backward()
        return features.grad, connected.tail.meter.bytes_up

    expected, single_upload_bytes = compute_gradient(model)
    monkeypatch.setattr("salt_server.app.GraphCache", lambda: GraphCache(capacity=0))
    with (
        Server(served_model, ServerConfig("127.0.0.1:0")) as server,
        salt_client.connect(str(server.address)) as uncached_model,
    ):
        actual, double_upload_bytes = compute_gradient(uncached_model)
    assert torch.equal(actual, expected)
    assert double_upload_bytes > 1.8 * single_upload_bytes


def test_any_callable_can_be_the_head(address, model, full_model, batch):
    with salt_client.connect(
        address, head=lambda images: 2 * full_model.network[:5](images), device="cpu"
    ) as custom_model:
        torch.testing.assert_close(custom_model.head(batch[0]), 2 * model.head(batch[0]), atol=1e-4, rtol=1e-4)


def test_invalid_input_in_custom_loop_raises_specific_error(model, batch):
    features = model.head(batch[0])
    with pytest.raises(InputError, match=r"\(N, 3, 16, 16\)"):
        model.head(torch.zeros(1, 3, 8, 8))
    with pytest.raises(InputError, match=r"\(N, 32, 8, 8\)"):
        model.tail(features[:, :5])
    with pytest.raises(InputError, match="NaN"):
        model.tail(features * torch.nan)
    with pytest.raises(LimitError, match="at most 1024"):
        model.tail(torch.zeros(1025, *model.feature_shape))
    with pytest.raises(InputError, match="from 0 to 9"):
        model.tail.cross_entropy(features, batch[1] + 10)
    assert model.tail(features).shape == (16, 10)
