import numpy as np
import pytest
from tiny import Linear, wrap

from art_vit.estimators.remote import caller

SHAPE, EPS = (1, 4, 4), 8 / 255


class Problem:
    """A linear model on 8-bit images. An image is robust exactly if its score exceeds `eps` times the weights' sum."""

    eps = EPS
    w = np.repeat([1.0, -1.0], 8).reshape(SHAPE)

    def __init__(self, count, robust=0.5, wrong=0.1, seed=0):
        random = np.random.default_rng(seed)
        kind = random.permutation(np.arange(count) + 0.5) / count
        self.is_right, self.is_robust = kind >= wrong, kind >= 1 - robust
        levels = np.where(self.is_robust, random.integers(14, 30, count), random.integers(2, 5, count))
        side = random.permutation(np.arange(count) % 2)
        texture = np.tile(random.integers(-40, 40, (count, 1, 2, 4)), (1, 1, 2, 1))
        pixels = 128 + texture + (levels * (2 * side - 1))[:, None, None, None] * self.w
        self.x, self.y = (pixels / 255).astype(np.float32), np.where(self.is_right, side, 1 - side)

    def model(self, module=None, **settings):
        return wrap(module or Linear(self.w), SHAPE, 2, **settings)

    def label_of(self, pixels):
        """For an endpoint, from uint8 (C, H, W)."""
        return ["cat", "dog"][int((pixels * self.w).sum() > 0)]


@pytest.fixture(scope="session")
def problem():
    return Problem


@pytest.fixture(autouse=True)
def quick_and_local(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(caller, "_FIRST_BACKOFF", 1e-4)
