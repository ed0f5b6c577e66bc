"""Maximin Expected Flatness (Qiu et al. 2024): https://arxiv.org/abs/2405.16181"""

from dataclasses import field

import torch
from torch import Tensor

from art_vit.attacks.declaration import register_attack
from art_vit.attacks.settings import Count, NonNegative, with_settings
from art_vit.attacks.transfer.transfer_attack import Batch, TransferAttack
from art_vit.threats.geometry import norm_order

_MEMORY_DECAY = 0.9


@register_attack("MEF")
@with_settings
class MEF(TransferAttack):
    """Follows the gradient of noisy copies, each moved by what its own earlier gradients showed.

    An example whose whole neighbourhood fools the surrogate is likely to fool a model with a boundary nearby.
    It keeps one array of the batch's size in memory for each copy. The other arguments are those of `TransferAttack`.

    :param spread: The noise's largest change of a pixel, as a multiple of `eps`. In L2, `eps` is first divided evenly
        among the pixels.
    :param lookahead: How far a copy is moved along its earlier gradients, in the same unit.
    """

    _takes_any_shape = True

    max_iter: Count = field(default=20, kw_only=False)
    decay: NonNegative = 0.5
    spread: NonNegative = 2.0
    lookahead: NonNegative = 0.15

    def _gradient(self, batch: Batch, x: Tensor, copies: slice) -> Tensor:
        nb_pixels = x[0].numel()
        per_pixel = float(self.eps) / nb_pixels ** (1 / norm_order(self.norm))
        reach = float(self.spread) * per_pixel
        memory = batch.memories[copies]
        noise = torch.empty_like(memory).uniform_(-reach, reach, generator=batch.generator)
        directions = batch.directions(noise.add_(x).add_(memory, alpha=float(self.lookahead) * per_pixel))
        # Times the number of pixels, a direction's mean size is 1.
        memory.mul_(-_MEMORY_DECAY).add_(directions, alpha=nb_pixels)
        return directions.sum(0)
