"""Defences that act layer by layer (Gu et al. 2023, https://arxiv.org/abs/2309.06438)."""

from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from art_vit.checks import check_number
from art_vit.defences.base import GeneratorSource, ModelDefence, uniform
from art_vit.defences.strength import FEATURE_SIGMAS, RATES
from art_vit.errors import UserError
from art_vit.models.backbone import Backbone
from art_vit.models.sites import Draws, Effect
from art_vit.plurals import counted

Strengths = float | Sequence[float]


def _checked(name: str, strength: Any, layers: Sequence[int] | None, **bounds: Any) -> Strengths:
    per_layer = np.ndim(strength) == 1
    for value in strength if per_layer else [strength]:
        check_number(name, value, **bounds)
    if layers is not None and not (
        np.ndim(layers) == 1 and len(layers) and all(isinstance(i, Integral) for i in layers)
    ):
        raise UserError(f"`layers` must list at least one layer by its index, or be None for all, not {layers!r}.")
    return tuple(map(float, strength)) if per_layer else float(strength)


def _by_layer(strength: Strengths, layers: Sequence[int] | None, nb_layers: int) -> dict[int, float]:
    """The layers with a strength above zero."""
    chosen = list(range(nb_layers) if layers is None else layers)
    if not chosen or not all(-nb_layers <= layer < nb_layers for layer in chosen):
        raise UserError(f"The model has {counted(nb_layers, 'layer')}, counted from 0, but `layers` is {chosen}.")
    if len({layer % nb_layers for layer in chosen}) < len(chosen):
        raise UserError(f"`layers` names a layer twice: {chosen}.")
    strengths = list(strength) if isinstance(strength, Sequence) else [strength] * len(chosen)
    if len(strengths) != len(chosen):
        raise UserError(
            f"There are {len(strengths)} strengths for {counted(len(chosen), 'layer')}. Give a single strength, or one "
            "for each layer."
        )
    return {layer % nb_layers: value for layer, value in zip(chosen, strengths, strict=True) if value}


def _noise(draws: Draws, generator: GeneratorSource, sigma: float, relative: bool) -> Effect:
    def sample(shape: tuple[int, ...]) -> Tensor:
        source = generator()
        return torch.randn(shape, generator=source, device=source.device)

    def effect(x: Tensor) -> Tensor:
        noise = draws.take(sample, tuple(x.shape)).to(x.dtype)
        if relative:
            noise = noise * x.std(dim=tuple(range(1, x.dim())), keepdim=True)
        return x.add(noise, alpha=sigma)

    return effect


class AttentionPerturbation(ModelDefence):
    """PAttnPert (Gu et al., section 3.2.3): attention uses a random subset of the query and key dimensions.

    Each image, layer and head has its own subset. The softmax keeps its original scale.

    :param rate: The probability that a dimension is dropped; one value, or one for each layer.
    :param layers: The attention layers to defend. All by default.
    """

    name = "PAttnPert"
    strength_range = RATES

    def __init__(self, rate: Strengths = 0.05, *, layers: Sequence[int] | None = None) -> None:
        self.rate = _checked("rate", rate, layers, high=1, below=True)
        self.layers = layers

    def attach(self, backbone: Backbone, generator: GeneratorSource) -> None:
        def stays(rate: float, shape: tuple[int, ...]) -> Tensor:
            return uniform(shape, generator()) >= rate

        for layer, rate in _by_layer(self.rate, self.layers, backbone.nb_key_layers).items():
            backbone.mask_keys(layer, partial(stays, rate))


class ActivationNoise(ModelDefence):
    """PNI as Gu et al. use it (appendix C): untrained Gaussian noise on the output of each block, CNNs' too.

    :param sigma: The standard deviation; one value, or one for each layer.
    :param layers: The blocks to defend. All by default.
    """

    name = "PNI"
    strength_range = FEATURE_SIGMAS

    def __init__(self, sigma: Strengths = 0.1, *, layers: Sequence[int] | None = None) -> None:
        self.sigma = _checked("sigma", sigma, layers)
        self.layers = layers

    def attach(self, backbone: Backbone, generator: GeneratorSource) -> None:
        for layer, sigma in _by_layer(self.sigma, self.layers, len(backbone.blocks)).items():
            backbone.change_block(layer, _noise(backbone.draws, generator, sigma, relative=False), at_input=False)


class RandomFeatureNoise(ModelDefence):
    """The random feature defence: Gaussian noise on the input of chosen blocks.

    Nguyen et al. 2024, https://arxiv.org/abs/2310.00567

    :param sigma: The standard deviation; one value, or one for each layer.
    :param layers: The blocks to defend. All by default.
    :param relative: Multiply `sigma` by the standard deviation of each image's features.
    """

    name = "RFD"
    strength_range = FEATURE_SIGMAS

    def __init__(self, sigma: Strengths = 0.05, *, layers: Sequence[int] | None = None, relative: bool = False) -> None:
        self.sigma = _checked("sigma", sigma, layers)
        self.layers = layers
        self.relative = relative

    def attach(self, backbone: Backbone, generator: GeneratorSource) -> None:
        for layer, sigma in _by_layer(self.sigma, self.layers, len(backbone.blocks)).items():
            backbone.change_block(layer, _noise(backbone.draws, generator, sigma, self.relative), at_input=True)
