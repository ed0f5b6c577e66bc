"""Defences on a ViT's sequence of patches (Gu et al. 2023, https://arxiv.org/abs/2309.06438)."""

from torch import Tensor

from art_vit.checks import check_number
from art_vit.defences.base import GeneratorSource, ModelDefence, partial_permutation, uniform
from art_vit.defences.strength import RATES
from art_vit.models.backbone import Backbone


class PatchPermutation(ModelDefence):
    """PRPerm (Gu et al., section 3.2.1): some patches get one another's position embeddings.

    :param rate: The share of patches that move, rounded to a count of at least two.
    """

    name = "PRPerm"
    strength_range = RATES

    def __init__(self, rate: float = 0.05) -> None:
        check_number("rate", rate, 0, 1)
        self.rate = float(rate)

    def attach(self, backbone: Backbone, generator: GeneratorSource) -> None:
        rate = self.rate
        if rate:
            backbone.reorder_patches(lambda shape: partial_permutation(shape, rate, generator()))
        else:
            backbone.require("patches")


class PatchDrop(ModelDefence):
    """PRDrop (Gu et al., section 3.2.2): some patches are removed from the sequence, for all layers.

    :param rate: The probability that a patch is dropped. One patch always stays.
    :param fixed_count: Drop exactly that share, and at least one patch. The shorter sequence runs faster.
    """

    name = "PRDrop"
    strength_range = RATES

    def __init__(self, rate: float = 0.05, *, fixed_count: bool = False) -> None:
        check_number("rate", rate, 0, 1, below=True)
        self.rate = float(rate)
        self.fixed_count = fixed_count

    def attach(self, backbone: Backbone, generator: GeneratorSource) -> None:
        rate = self.rate

        def survivors(shape: tuple[int, ...]) -> Tensor:
            count = max(1, shape[1] - max(1, round(rate * shape[1])))
            return uniform(shape, generator()).topk(count, dim=1).indices.sort(dim=1).values

        def stays(shape: tuple[int, ...]) -> Tensor:
            luck = uniform(shape, generator())
            return (luck >= rate).scatter_(1, luck.argmax(1, keepdim=True), True)

        if not rate:
            backbone.require("tokens")
        elif self.fixed_count:
            backbone.select_patches(survivors)
        else:
            backbone.mask_patches(stays)
