import pytest
import torch
from forgetting import PositionPenalty, texture_like
from sklearn.linear_model import LinearRegression


def test_the_penalty_is_what_a_linear_probe_explains_and_descending_it_removes_that():
    places = torch.cartesian_prod(torch.arange(20.0), torch.arange(30.0))
    noise, leak = torch.randn(600, 8), (0.05 * torch.randn(2, 8)).requires_grad_()
    features = noise + places @ leak
    explained = LinearRegression().fit(features.detach(), places).score(features.detach(), places)
    penalty = PositionPenalty()
    assert penalty(features.view(20, 30, 8)).item() / 2 == pytest.approx(explained, abs=0.01)
    for _ in range(60):
        (gradient,) = torch.autograd.grad(last := penalty((noise + places @ leak).view(20, 30, 8)), leak)
        leak.data -= 2e-3 * gradient
    assert last < 0.05 < explained


def test_a_texture_has_the_crops_colours_and_none_of_its_layout():
    street = 0.1 * torch.randn(3, 64, 64)
    street[:, :32] += 1
    textures = torch.stack([texture_like(street, seed) for seed in range(200)])
    assert textures.shape[1:] == (3, 128, 128)
    assert [half.mean().item() for half in textures.chunk(2, dim=2)] == pytest.approx([0.5, 0.5], abs=0.05)
    assert textures.flatten(1).std(dim=1).min() > 0.3
