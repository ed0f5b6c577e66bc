"""Patch-Fool (Fu et al. 2022, https://arxiv.org/abs/2203.08392), with a search for the place."""

from collections.abc import Sequence
from dataclasses import field, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from art_vit.attacks.base import StickerAttack, attack_seed
from art_vit.attacks.declaration import Cost, register_attack
from art_vit.attacks.gradient.ensemble_attack import AttackedModel, EnsembleAttack
from art_vit.attacks.gradient.gaps import Quorum
from art_vit.attacks.gradient.quorum_attack import Outcome, QuorumAttack
from art_vit.attacks.settings import Count, CountOrZero, with_settings
from art_vit.attacks.sticker.canvas import Canvas
from art_vit.attacks.sticker.descent import Descent, Schedule
from art_vit.attacks.sticker.mask_gaps import MaskGaps
from art_vit.attacks.sticker.sticker_gaps import StickerGaps
from art_vit.errors import UserError
from art_vit.estimators import PatchCleanser
from art_vit.portable.attack import OfRange

# Late rounds have few images left, so several batches are searched together, as far as they fit in memory.
_BATCHES_IN_A_GROUP = 4
_VALUES_IN_A_GROUP = 2**24


@register_attack("PatchFool")
@with_settings
class PatchFool(QuorumAttack, StickerAttack):
    """A white-box attack that may set any pixels inside one square, and looks for the square's best place.

    It starts at the most sensitive place, and is done with an image as soon as that is fooled. Each further round tries
    the next most sensitive places, and many ready patterns: pieces of a texture that favours a wrong class, pieces of
    one that draws a layer's attention, and the best stickers of this image and of the others. The best of them get more
    steps. Its losses are taken before the softmax, both of the classes and of the attention, so no saturation hides a
    gradient. A model without attention just gets no such texture.

    On a random model it goes on until all of many draws are wrong. Of an `Ensemble` it fools as many members as the
    rule asks for. On a `PatchCleanser` it works through the pairs of masks that fail, and leaves proved images alone.
    It stops at the boundary, so to fool another model take `PatchTransfer`.

    :param sticker: The side of the square, in pixels.
    :param max_iter: The steps of the longest descent. The others keep in proportion.
    :param nb_places: The sensitive places that a round tries. The number of patterns keeps in proportion.
    :param nb_rounds: The rounds after the first place.
    :param nb_draws: The most draws of a random model, or masks of a `PatchCleanser`, that one step averages.
    """

    declaration = replace(
        EnsembleAttack.declaration,
        norms=(),
        has_radius=False,
        has_sticker=True,
        takes_mask=False,
        passes_rejections=True,
        cost=lambda attack: Cost(gradients=attack.schedule.most_gradients),
    )
    _gaps: ClassVar[type[StickerGaps]] = StickerGaps

    eps: float = field(default=OfRange(1), init=False)
    max_iter: int = field(default=20, kw_only=False)
    nb_places: Count = 6
    nb_rounds: CountOrZero = 4
    nb_draws: int = 8
    seed: CountOrZero | None = None

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.max_iter, self.nb_places, self.nb_rounds)

    def generate(self, x: np.ndarray, y: np.ndarray | None = None, **kwargs: Any) -> np.ndarray:
        """Put one sticker on each image. Without `y`, the labels are the model's answers."""
        self._generator = torch.Generator().manual_seed(attack_seed(self))
        return super().generate(x, y, **kwargs)

    def _group_size(self) -> int:
        fitting = _VALUES_IN_A_GROUP // int(np.prod(self.estimator.input_shape))
        return max(1, min(fitting, _BATCHES_IN_A_GROUP * self.batch_size))

    def _search(
        self, models: Sequence[AttackedModel], clean: Tensor, labels: Tensor, free: Tensor | None, quorum: Quorum
    ) -> Outcome:
        canvas = Canvas(clean, *self._pixel_range(clean), self.sticker, self.estimator.channels_first)
        settings: dict[str, Any] = {"targeted": self.targeted, "batch_size": self.batch_size}
        gaps: StickerGaps
        if isinstance(cleanser := self.estimator, PatchCleanser):
            gaps = MaskGaps(cleanser, models[0], canvas, labels, self._generator, nb_views=self.nb_draws, **settings)
            models = [self._member(cleanser.estimator)]
        else:
            gaps = self._gaps(models, canvas, labels, quorum, **settings)
        return Descent(gaps, models, canvas, self.schedule, self._generator).run()

    def _pixel_range(self, clean: Tensor) -> tuple[Tensor, Tensor]:
        """Where the estimator states no limit, the images' own extremes stand in."""
        low, high = (end.where(end.isfinite(), own) for end, own in zip(self.bounds, clean.aminmax(), strict=True))
        if (low >= high).all():
            raise UserError(
                "The pixel range cannot be told from images of one value. Give the estimator `clip_values`."
            )
        return low, high
