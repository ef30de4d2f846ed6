from functools import partial

import numpy as np
import pytest
import torch
from support import CAT, relative_error

from vggnet import synthesis
from vggnet.style import StyleTransfer, lbfgs
from vggnet.style.objective import SMOOTHNESS, Smoothed
from vggnet.synthesis import Adam, Level, optimise


def roughness(x):
    return SMOOTHNESS * sum(x.diff(dim=axis).square().sum() for axis in (2, 3)) / (2 * x.numel())


def test_adam_and_the_smoothness_term_equal_pytorchs():
    start, aim = torch.rand(2, 1, 3, 9, 7)
    *_, last = optimise(
        start,
        [Level((7, 9), 5)],
        lambda size: lambda x: (x - aim).square().mean(),
        lambda x, steps: Smoothed(Adam(x, steps, learning_rate=0.025), x),
    )
    x = start.clone().requires_grad_()
    optimiser = torch.optim.Adam([x], betas=(0.9, 0.99))
    for step in range(1, 6):
        optimiser.zero_grad()
        ((x - aim).square().mean() + roughness(x)).backward()
        optimiser.param_groups[0]["lr"] = 0.025 * (1 + np.cos(np.pi * step / 6)) / 2
        optimiser.step()
        x.data.clamp_(0, 1)
    assert relative_error(last.pixels(), x) < 1e-5


def test_a_parametrisation_carries_over_levels():
    class Logits(synthesis.Parametrisation):
        encode, decode, project = staticmethod(torch.logit), staticmethod(torch.sigmoid), staticmethod(lambda _: None)

    levels, adam = [Level((4, 4), 150), Level((8, 6), 1)], partial(Adam, learning_rate=0.2)
    start = torch.full((2, 3, 4, 4), 0.5)
    *_, last = optimise(start, levels, lambda _: lambda x: (x - 0.2).square().mean(), adam, parametrisation=Logits())
    assert (last.done, last.pixels().shape) == (1, (2, 3, 6, 8))
    assert last.loss < 1e-4
    assert (start == 0.5).all()


@pytest.mark.parametrize("history", [1, 5])
def test_lbfgs_solves_a_quadratic(history, monkeypatch):
    monkeypatch.setattr(lbfgs, "MAX_HISTORY", history)
    aim = torch.rand(1, 3, 9, 7)
    levels, start = [Level((7, 9), 150)], torch.rand_like(aim)
    *_, last = optimise(
        start, levels, lambda _: lambda x: (x - aim).square().mean(), lambda x, _: Smoothed(lbfgs.LBFGS(x), x)
    )
    x = last.pixels().requires_grad_()
    (grad,) = torch.autograd.grad((x - aim).square().mean() + roughness(x), x)
    assert grad.abs().max() * x.numel() < 0.02


def test_lbfgs_takes_back_a_step_that_fails():
    pixels = torch.full((1, 3, 8, 8), 0.5)
    optimiser = lbfgs.LBFGS(pixels)
    for loss in range(20):
        optimiser.step(torch.ones_like(pixels), loss)
    assert (pixels - 0.5).abs().max() < 1e-6


def test_lbfgs_stays_at_a_minimum():
    optimiser = lbfgs.LBFGS(pixels := torch.zeros(1, 1, 8, 8))
    for _ in range(3):
        optimiser.step(torch.zeros_like(pixels), 0)
    assert not pixels.any()


def test_lbfgs_beats_adam_in_half_the_steps(monkeypatch):
    def final_loss(steps):
        seen = []
        style = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8).repeat(5, 0).repeat(5, 1)
        StyleTransfer(CAT, style, size=64, steps=steps).run(seen.append)
        return seen[-1].loss

    ours = final_loss(25)
    monkeypatch.setattr("vggnet.style.transfer.LBFGS", partial(Adam, steps=50, learning_rate=0.025))
    assert ours < final_loss(50)
