"""SimBA, the simple black-box attack (Guo et al. 2019): https://arxiv.org/abs/1905.07121"""

from dataclasses import replace

import torch
from art.attacks import evasion
from torch import Tensor

from art_vit.attacks.base import OfRange
from art_vit.attacks.dct import cosine_waves
from art_vit.attacks.declaration import register_attack
from art_vit.attacks.query.query_attack import ScoreAttack
from art_vit.attacks.query.search import ScoreSearch
from art_vit.attacks.query.selection import put
from art_vit.attacks.settings import Flag, Positive, with_settings
from art_vit.errors import UserError


@register_attack("SimBA")
@with_settings
class SimBA(ScoreAttack, evasion.SimBA):
    """Tries one orthonormal direction after another, and keeps a step that lowers the label's probability.

    :param attack: `"dct"` for cosine waves, `"px"` for single pixels.
    :param epsilon: The L2 length of one step. The attack has no radius of its own.
    :param order: The order of pixels: `"random"` or `"diag"`.
    :param freq_dim: The lowest frequencies, which come first; then `stride` more at a time.
    :param both_ways: Also try the second sign when the first has helped, as ART does.
    """

    declaration = replace(
        ScoreAttack.declaration, norms=(2.0,), has_radius=False, takes_mask=True, probes_leave_radius=True
    )
    presets = {
        "gu2023": {
            "epsilon": OfRange(0.2),
            "freq_dim": 40,
            "max_iter": 10_000,
            "both_ways": True,
            "max_queries": 20_100,
        }
    }
    _upstream = evasion.SimBA
    _reads_odds = True

    attack: str = "dct"
    epsilon: Positive = OfRange(0.1)
    order: str = "random"
    freq_dim: int = 4
    stride: int = 1
    both_ways: Flag = False

    def _search(self, search: ScoreSearch) -> Tensor:
        n, C, H, W = search.clean.shape
        rows, columns = (
            cosine_waves(size, search.device) if self.attack == "dct" else torch.eye(size, device=search.device)
            for size in (H, W)
        )
        base = search.clean.clone()
        current = search.clean.clone()
        loss = search.clean_loss.clone()
        sequence = self._sequence(search, search.everyone)
        # Each image has its own direction and sign, so that first and second tries share a batch. Sign 0 re-reads.
        signs = base.new_tensor([0] * self.reread + [-1, 1])
        step = sequence.new_zeros(n)
        turn = sequence.new_zeros(n)
        # An image takes at most one step a pass, so none runs out of directions in fewer passes than this.
        passes_to_go = C * H * W
        while True:
            ids = search.active(None if self.max_iter is None else step < self.max_iter)
            if not len(ids):
                return current
            index = sequence[ids, step[ids] % (C * H * W)]
            sign = signs[turn[ids]]
            wave = self.epsilon * rows[index // W % H, :, None] * columns[index % W, None, :]
            if search.mask is not None:
                wave *= search.mask[ids, index // (H * W)]
            candidates = base.index_select(0, ids)
            candidates[torch.arange(len(ids), device=search.device), index // (H * W)] += sign[:, None, None] * wave
            new_loss = search.attempt(ids, search.clip(candidates), within_budget=True)
            kept = (new_loss < loss[ids]) | (sign == 0)
            put(current, ids, kept, candidates)
            put(loss, ids, kept, new_loss)
            through = (sign > 0) | ((sign < 0) & kept & (not self.both_ways))
            put(base, ids, through, current, by_id=True)
            step[ids] = step[ids] + through
            turn[ids] = (turn[ids] + 1) * ~through
            passes_to_go -= 1
            if not passes_to_go:
                used = step[ids] % (C * H * W)
                if len(again := ids[through & (used == 0)]):
                    sequence[again] = self._sequence(search, again)
                passes_to_go = C * H * W - int(used.max())

    def _sequence(self, search: ScoreSearch, ids: Tensor) -> Tensor:
        """For each image, the order of all directions, as indices into (C, H, W). Masked pixels come last."""
        _, C, H, W = search.clean.shape
        channel, row, column = torch.unravel_index(torch.arange(C * H * W, device=search.device), (C, H, W))
        if self.attack == "px" and self.order == "diag":
            order = (((row + column) * H + row) * C + channel).argsort().repeat(len(ids), 1)
        else:
            ring = ((torch.maximum(row, column) - self.freq_dim) // self.stride + 1).clamp_min(0)
            order = (search.uniform(len(ids), C * H * W) + ring * (self.attack == "dct")).argsort(1)
        if self.attack == "px" and search.mask is not None:
            order = order.gather(1, (-search.mask[ids].flatten(1).gather(1, order)).argsort(dim=1, stable=True))
        return order

    def _check_params(self) -> None:
        super()._check_params()
        if self.attack == "dct" and self.order != "random":
            raise UserError('`order` sets the order of the pixels, so it needs attack="px".')
        if self.attack == "px" and (self.freq_dim, self.stride) != (4, 1):
            raise UserError('`freq_dim` and `stride` order the cosine waves, so they need attack="dct".')
