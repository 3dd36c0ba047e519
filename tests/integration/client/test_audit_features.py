"""The audit on features that are not channels-first maps."""

import numpy as np
import timm
import torch

import salt_client
from salt_common.data.dataset import Dataset, DataSplit
from salt_common.data.preprocessing import Preprocessing
from salt_server.app import Server
from salt_server.config import ServerConfig
from salt_server.models.model import Model
from salt_server.runtime.served_model import prepare_model


def test_tokens_of_non_square_input_are_inverted(monkeypatch):
    """Each patch has an independent color, so a decoder can recover it only from that patch's own token."""
    monkeypatch.setattr("salt_client.auditing.runner.sweep_noise", lambda *_, **__: ())  # it doubles the run time
    torch.manual_seed(0)
    network = timm.models.VisionTransformer((12, 48), patch_size=4, num_classes=2, embed_dim=16, depth=1, num_heads=2)
    full_model = Model("vit", network.eval().requires_grad_(False), Preprocessing((3, 12, 48)), ("a", "b"))
    images = np.random.default_rng(0).integers(0, 256, (80, 3, 12, 3), np.uint8).repeat(4, axis=1).repeat(4, axis=2)
    dataset = Dataset("patches", ("a", "b"), DataSplit(images, np.arange(80) % 2))
    with (
        Server(prepare_model(full_model, "pos_drop", device="cpu"), ServerConfig("127.0.0.1:0")) as server,
        salt_client.connect(str(server.address)) as model,
    ):
        assert model.feature_shape == (37, 16)
        recipe = salt_client.Recipe(epochs=1, width=8, normalize_contrast=False, transform=False)
        result = salt_client.audit(model, dataset, salt_client.train(model, dataset, recipe=recipe).adapter, steps=20)
    assert result.inversion["paper"].ssim > 0.4
    assert result.floor.ssim < 0.2
