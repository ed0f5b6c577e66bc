"""Other libraries' attacks on models whose gradients vanish, are not finite, or vary from draw to draw."""

import warnings
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from art.attacks.evasion import DeepFool, FastGradientMethod
from art.estimators.classification import PyTorchClassifier
from scipy.stats import norm
from tiny import Linear, wrap
from torch import nn

from art_vit.attacks import MEF, AutoAttack, BalancedSAGA, TorchAttack, white_box
from art_vit.attacks.adapters.gradient_watch import VanishingGradientWarning, gradient_errors
from art_vit.defences import SmallNoise
from art_vit.estimators.gradients import GradientError

SHAPE = (1, 4, 4)
W = np.random.default_rng(0).normal(size=SHAPE).astype(np.float32)
# Only the first image is bright enough to meet the faults below.
X, Y = np.float32([0.8, 0.5, 0.45]).reshape(3, 1, 1, 1).repeat(4, 2).repeat(4, 3), np.zeros(3, int)
BRIDGED = {
    **{name: lambda m, name=name: white_box(name, m, 0.05, max_iter=3, verbose=False) for name in ("MIM", "PGD", "CW")},
    "FGSM": lambda m: white_box("FGSM", m, 0.05),
    "APGD": lambda m: white_box("APGD", m, 0.05, max_iter=3, verbose=False),
    **{
        f"torchattacks {name}": lambda m, name=name: TorchAttack(m, name, steps=3, verbose=False)
        for name in ("PGD", "CW", "FAB", "DeepFool")
    },
}


class OnBrightImages(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, x):
        return torch.stack([self.fault(image) if image.mean() > 0.7 else image for image in x])


def faulty(fault):
    model = nn.Sequential(OnBrightImages(fault), Linear(W, 3.0))
    return PyTorchClassifier(model, nn.CrossEntropyLoss(), SHAPE, 2, clip_values=(0, 1), device_type="cpu")


@pytest.mark.parametrize("name", BRIDGED)
def test_one_image_with_no_gradient_is_warned_of(name):
    divides_by_it = pytest.raises(FloatingPointError, match="returned NaN") if "DeepFool" in name else nullcontext()
    with pytest.warns(VanishingGradientWarning, match="at least 1 of 3"), divides_by_it:
        BRIDGED[name](faulty(lambda x: (x * 255).round() / 255)).generate(X, Y)


@pytest.mark.parametrize("name", BRIDGED)
def test_one_image_with_a_nan_gradient_is_an_error(name):
    with pytest.raises(FloatingPointError, match="gradient holds NaN"):
        BRIDGED[name](faulty(lambda x: x + 0 * (x - x).sqrt())).generate(X, Y)


@pytest.mark.parametrize(
    "fault", [torch.Tensor.detach, lambda x: torch.from_numpy(x.numpy()), lambda x: x // 0.01 / 100]
)
def test_a_model_with_no_gradient_raises_one_type_in_every_attack(fault):
    model = faulty(fault)
    for attack in [*(make(model) for make in BRIDGED.values()), BalancedSAGA(model), MEF(model)]:
        with pytest.raises(GradientError):
            attack.generate(X[:1], Y[:1])
    for attack in FastGradientMethod(model), DeepFool(model, verbose=False):
        with pytest.raises(GradientError), gradient_errors(attack, X[:1]):
            attack.generate(X[:1], np.eye(2)[Y[:1]])


def test_another_failure_stays_what_it_is():
    with pytest.raises(RuntimeError, match="gradual"), gradient_errors(FastGradientMethod(faulty(abs)), X):
        raise RuntimeError("gradual")


def test_a_healthy_model_raises_no_alarm():
    steep = wrap(Linear(W * 1000), SHAPE, 2)
    with warnings.catch_warnings(action="error", category=VanishingGradientWarning):
        for make in BRIDGED.values():
            make(wrap(Linear(W, 0.1), SHAPE, 2)).generate(X, Y)
        # The loss saturates here, but only once the target is reached.
        for attack in white_box("MIM", steep, 0.3, targeted=True), TorchAttack(steep, "BIM", eps=0.3, targeted=True):
            assert steep.predict(attack.generate(X[1:2], np.ones(1, int)))[0, 1] > 200


@pytest.mark.parametrize(
    "make",
    [
        lambda m: AutoAttack(m, 0.05, version="rand", seed=0, verbose=False),
        lambda m: TorchAttack(m, "AutoAttack", eps=0.05, version="rand", seed=0, verbose=False),
        lambda m: TorchAttack(m, "APGD", eps=0.05, eot_iter=4, seed=0, verbose=False),
        lambda m: white_box("APGD", m, 0.05, max_iter=10, seed=0, verbose=False),
    ],
)
def test_no_example_is_kept_or_dropped_on_one_draw(make):
    """The model is right on 69% of the draws at the clean image, and on a known share at the best example."""
    sigma, x = 0.15, np.full((24, *SHAPE), 0.5, np.float32)
    spread = sigma * np.linalg.norm(W)
    plain = wrap(Linear(W, 0.5 * spread), SHAPE, 2)
    x_adv = make(plain.with_defences(SmallNoise(sigma), seed=0)).generate(x, np.zeros(24, int))
    accuracy = norm.cdf(-plain.predict(x_adv)[:, 1] / spread).mean()
    assert accuracy == pytest.approx(norm.cdf(0.5 - 0.05 * np.abs(W).sum() / spread), abs=0.015)
