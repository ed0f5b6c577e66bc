"""Small models and data that the tests share."""

import functools

import numpy as np
import timm
import torch
from sklearn.datasets import load_digits
from torch import nn

from art_vit import VisionClassifier, finetune
from art_vit.models import CifarResNet

SHAPE = (3, 16, 16)


def tiny_vit(seed=0, **changes):
    """Random weights, large enough that every part of the model matters."""
    torch.manual_seed(seed)
    settings = {"img_size": 16, "patch_size": 4, "embed_dim": 24, "depth": 2, "num_heads": 2, "num_classes": 5}
    return enliven(timm.create_model("vit_tiny_patch16_224", **{**settings, **changes}))


def enliven(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.15)
    return model.eval()


def tiny_cnn(seed=0):
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.GELU(), nn.Dropout(0.3), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    return enliven(nn.Sequential(*layers, nn.Linear(24, 5)))


def wrap(model, shape=SHAPE, nb_classes=5, **settings):
    return VisionClassifier(model, input_shape=shape, nb_classes=nb_classes, device="cpu", **settings)


def images(count=6, shape=SHAPE, seed=0, low=0.0, high=1.0):
    return np.random.default_rng(seed).uniform(low, high, (count, *shape)).astype(np.float32)


class Linear(nn.Module):
    """Two classes: class 1 wins where w·(x − 0.5) exceeds `offset`."""

    def __init__(self, w, offset=0.0):
        super().__init__()
        self.w = nn.Parameter(torch.as_tensor(w, dtype=torch.float32))
        self.offset = offset
        self.seen = 0

    def forward(self, x):
        self.seen += len(x)
        score = ((x - 0.5) * self.w).flatten(1).sum(1) - self.offset
        return torch.stack([torch.zeros_like(score), score], dim=1)


@functools.cache
def digits():
    """Training images and labels, then held-out ones."""
    data = load_digits()
    x = (data.images[:, None] / 16).astype(np.float32)
    return x[:1400], data.target[:1400], x[1400:], data.target[1400:]


def digit_model(kind, seed=0):
    torch.manual_seed(seed)
    if kind == "vit":
        shape = {"img_size": 8, "patch_size": 2, "embed_dim": 32, "depth": 1, "num_heads": 2, "mlp_ratio": 2}
        return timm.create_model("vit_tiny_patch16_224", num_classes=10, in_chans=1, **shape)
    if kind == "cnn":
        return CifarResNet(8, in_chans=1)
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 10))


@functools.cache
def trained(kind, seed=0):
    """A "vit", "cnn" or "mlp" that gets about 90% of the digits right. Shared, so do not change its weights."""
    classifier = wrap(digit_model(kind, seed), (1, 8, 8), 10, preprocessing=(0.3, 0.4))
    epochs = {"vit": 14, "cnn": 3, "mlp": 8}[kind]
    finetune(classifier, *digits()[:2], nb_epochs=epochs, learning_rate=8e-3, seed=seed, verbose=False)
    return classifier


def all_right(models, count):
    """Held-out digits that all `models` get right."""
    x, y = digits()[2:]
    right = np.all([model.predict(x).argmax(1) == y for model in models], axis=0)
    return x[right][:count], y[right][:count]
