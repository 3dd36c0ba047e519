"""The Muon optimizer's update."""

import pytest
import torch

from salt_common.nn.optimizers import Muon


def create_gradient(shape):
    """Return a gradient whose singular values span a factor of 10, with its singular vectors."""
    torch.manual_seed(0)
    left, values, right = torch.linalg.svd(torch.randn(shape).flatten(1), full_matrices=False)
    return (left * torch.logspace(0, -1, len(values)) @ right).reshape(shape), left, right


def take_step(optimizer, weight, gradient):
    """Apply one step, and return the decrease of `weight`."""
    previous_weight = weight.clone()
    weight.grad = gradient
    optimizer.step()
    return previous_weight - weight


@pytest.mark.parametrize("scale", [1e-6, 1e3])
@pytest.mark.parametrize("shape", [(6, 10), (10, 6), (6, 4, 3, 3)])
def test_muon_step_has_the_gradients_singular_vectors_and_singular_values_near_one(shape, scale):
    gradient, left, right = create_gradient(shape)
    weight = torch.zeros(shape)
    step = take_step(Muon([weight], 0.1, 0.8, 0, torch.float32), weight, scale * gradient)
    projected = left.T @ step.flatten(1) @ right.T / 0.1
    torch.testing.assert_close(projected, projected.diag().diag(), atol=1e-3, rtol=0)
    assert 0.6 < projected.diag().min() < projected.diag().max() < 1.3


def test_muon_uses_nesterov_momentum():
    weight = torch.zeros(1, 2)
    optimizer = Muon([weight], 1, 0.5, 0, torch.float32)
    take_step(optimizer, weight, torch.tensor([[1.0, 0]]))
    step = take_step(optimizer, weight, torch.tensor([[0, 1.0]]))
    assert (step[0, 1] / step[0, 0]).item() == pytest.approx(0.75 / 0.125)


def test_muon_decay_is_decoupled_from_the_gradient():
    weight = torch.ones(2, 3)
    step = take_step(Muon([weight], 0.1, 0.8, 0.5, torch.float32), weight, torch.zeros(2, 3))
    torch.testing.assert_close(step, torch.full((2, 3), 0.05))
