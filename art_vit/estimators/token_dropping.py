"""Running a ViT without the tokens under a mask.

No proof rests on this. The masked pixels are painted over first, so a token that stays by mistake shows nothing.
"""

import math
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from art_vit.defences.base import ModelDefence
from art_vit.estimators.base import TensorClassifier, overrides
from art_vit.estimators.defended_model import DefendedModel
from art_vit.estimators.gradients import leaving_weights_out
from art_vit.estimators.inputs import image_size
from art_vit.estimators.saving import NORMALISERS
from art_vit.estimators.scores import check_scores
from art_vit.estimators.trial import any_images
from art_vit.models.backbone import Backbone
from art_vit.models.last_block import skipping_unread_tokens
from art_vit.models.switches import holding
from art_vit.models.twin import has_hooks
from art_vit.portable.families import UnsupportedModelError
from art_vit.portable.twin import make_twin
from art_vit.randomness import seeded

# The indices (B, K) of the patches that stay in this pass, and the number of all patches.
_kept: ContextVar[tuple[Tensor, int]] = ContextVar("art_vit_kept_patches")


class _KeepPatches(ModelDefence):
    def attach(self, backbone: Backbone, generator: torch.Generator) -> None:
        backbone.select_patches(_kept_patches)


def _kept_patches(shape: tuple[int, ...]) -> Tensor:
    kept, nb_patches = _kept.get()
    if shape[1] != nb_patches:
        raise UnsupportedModelError("Its patches do not tile the image.")
    return kept[: shape[0]]


class TokenDropper:
    """The estimator's pipeline, on a twin of its ViT that runs on chosen patches only.

    :ivar patch: The height and width of a patch.
    :raise UnsupportedModelError: Unless each token stands for one patch of the image, and can be left out.
    """

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator
        self.patch = _patch_size(estimator)
        self.grid = [math.ceil(length / cell) for length, cell in zip(image_size(estimator), self.patch, strict=True)]
        whole = estimator.model
        self.model = DefendedModel(whole.plain, [_KeepPatches()], nb_classes=whole.nb_classes, device=whole.device)
        self.model.single_score = whole.single_score
        self.model.pairs_single_score = whole.pairs_single_score
        try:
            with torch.no_grad(), seeded(0, "try out"):
                self.scores(any_images(estimator, 2), torch.zeros(2, 1, dtype=torch.long, device=estimator.device))
        except (RuntimeError, IndexError) as error:
            raise UnsupportedModelError(f"It fails on a shorter sequence: {error!s:.200}") from error

    def logits(self, x: Tensor, kept: Tensor) -> Tensor:
        """As the estimator's `logits`, in its present mode. `kept` has a row of patch indices for each image."""
        return self.estimator._paired(self._outputs(x, kept, self.estimator.model.training))

    def scores(self, x: Tensor, kept: Tensor) -> Tensor:
        """As the estimator's `scores`."""
        scores = self.estimator._postprocessed(check_scores(self._outputs(x, kept, training=False)))
        return self.estimator._paired(scores.to(self.estimator.device, torch.float32))

    def _outputs(self, x: Tensor, kept: Tensor, training: bool) -> Tensor:
        self.model.training = training
        self.model.precision = self.estimator.model.precision
        self.model.compile_options = self.estimator.model.compile_options
        prepared = self.estimator._prepared(x)
        patches = kept.to(prepared.device), math.prod(self.grid)
        with holding(_kept, patches), leaving_weights_out(), skipping_unread_tokens():
            return self.model(prepared)


def _patch_size(estimator: Any) -> tuple[int, int]:
    if not isinstance(estimator, TensorClassifier) or not isinstance(estimator.model, DefendedModel):
        raise UnsupportedModelError("It is not a single model that runs here.")
    model = estimator.model
    steps = [*model.defences, *(step for step in estimator.preprocessing_operations if type(step) not in NORMALISERS)]
    if steps:
        raise UnsupportedModelError(f"It has {type(steps[0]).__name__}.")
    if overrides(estimator, "logits", "scores", "pipeline", "_outputs") or has_hooks(model) or "forward" in vars(model):
        raise UnsupportedModelError("It has a hook or a method of its own, which would be left out.")
    backbone = Backbone(make_twin(model.plain, {}))
    backbone.require("tokens")
    if not backbone.family.shortens(backbone.model):
        raise UnsupportedModelError("Its relative or rotary positions need the full grid of patches.")
    layers = [layer for each in backbone.patch_embeddings for layer in each.modules() if isinstance(layer, nn.Conv2d)]
    if len(layers) != 1 or layers[0].kernel_size != layers[0].stride or layers[0].padding not in ((0, 0), "valid"):
        raise UnsupportedModelError("Its tokens overlap.")
    return layers[0].stride[0], layers[0].stride[1]
