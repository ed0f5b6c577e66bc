"""Patch-RS (Croce et al. 2022): https://arxiv.org/abs/2006.12834"""

from dataclasses import replace

import torch
from torch import Tensor

from art_vit.attacks.base import StickerAttack
from art_vit.attacks.declaration import register_attack
from art_vit.attacks.query.query_attack import ScoreAttack
from art_vit.attacks.query.search import ScoreSearch
from art_vit.attacks.query.selection import put
from art_vit.attacks.settings import with_settings
from art_vit.attacks.sticker.painter import Painter, steps

# Shares of the budget: random stickers are tried until the first, and half of the chains are dropped at each other.
_FRESH_UNTIL = 0.1
_HALVE_AT = (0.2, 0.4)
_STEPS_BETWEEN_READINGS = 4
# The weight of a new reading in a sticker's loss.
_NEWS = 0.3


@register_attack("PatchRS")
@with_settings
class PatchRS(ScoreAttack, StickerAttack):
    """Repaints a part of the sticker or moves it, and keeps that if the margin falls. One query a step.

    It first tries random stickers at random places. The best few are then improved in turn, and the weaker ones are
    dropped as the budget runs out. It also tries the stickers of the other images. With `reread`, a change must win
    twice, and the sticker that it replaces is read afresh every few steps.

    :param sticker: The side of the square, in pixels.
    """

    declaration = replace(
        ScoreAttack.declaration,
        norms=(),
        has_radius=False,
        has_sticker=True,
        withstands_noise=lambda attack: attack.reread and attack.margin > 0,
    )
    _takes_large_steps = True

    def _search(self, search: ScoreSearch) -> Tensor:
        painter = Painter(search, self.sticker)
        chains = [_Chain(search, painter, self.reread) for _ in range(2 ** len(_HALVE_AT))]
        for step, ids, progress in steps(search, self._iterations(), self.max_iter):
            if len(chains) > (count := 2 ** sum(progress < each for each in _HALVE_AT)):
                chains = _ranked(chains)[:count]
            turn, index = divmod(step, len(chains))
            chain = chains[index]
            if progress < _FRESH_UNTIL:
                chain.offer(ids, *painter.fresh(len(ids)))
                continue
            if self.reread and not turn % _STEPS_BETWEEN_READINGS:
                chain.read_again(ids)
                ids = search.active()
            chain.offer(ids, *painter.changed(ids, chain.places, chain.pixels, turn, progress))
        best = _ranked(chains)[0]
        return painter.canvas.paste(search.everyone, best.places, best.pixels)


class _Chain:
    """One sticker for each image, and its loss."""

    def __init__(self, search: ScoreSearch, painter: Painter, is_noisy: bool) -> None:
        self._search = search
        self._canvas = painter.canvas
        self._is_noisy = is_noisy
        self.places, self.pixels = painter.fresh(len(search.clean))
        self.loss = torch.full_like(search.clean_loss, torch.inf)

    def offer(self, ids: Tensor, places: Tensor, pixels: Tensor) -> None:
        """Ask about new stickers, and take those that lower the loss."""
        points = self._canvas.paste(ids, places, pixels)
        loss = self._search.attempt(ids, points, within_budget=True)
        if self._is_noisy:
            # The first reading won by luck as often as not, so only the second counts.
            rows = ((loss < self.loss[ids]) & ~self._search.done[ids]).nonzero()[:, 0]
            loss[rows] = self._search.attempt(ids[rows], points[rows])
        is_better = loss < self.loss[ids]
        for kept, new in (self.places, places), (self.pixels, pixels), (self.loss, loss):
            put(kept, ids, is_better, new)

    def read_again(self, ids: Tensor) -> None:
        points = self._canvas.paste(ids, self.places[ids], self.pixels[ids])
        loss = self._search.attempt(ids, points, within_budget=True)
        self.loss[ids] = torch.where(self.loss[ids].isinf(), loss, self.loss[ids].lerp(loss, _NEWS))


def _ranked(chains: list[_Chain]) -> list[_Chain]:
    """Exchange the chains' stickers, so that the first chain has the best of each image."""
    order = torch.stack([chain.loss for chain in chains]).argsort(dim=0, stable=True)
    images = torch.arange(order.shape[1], device=order.device)
    for name in ("places", "pixels", "loss"):
        ranked = torch.stack([getattr(each, name) for each in chains])[order, images]
        for chain, values in zip(chains, ranked, strict=True):
            setattr(chain, name, values)
    return chains
