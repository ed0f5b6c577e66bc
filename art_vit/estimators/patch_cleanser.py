"""PatchCleanser (Xiang et al. 2022, https://arxiv.org/abs/2108.09135): answers that no sticker can change."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from art_vit.errors import UserError
from art_vit.estimators.base import has_own_predict
from art_vit.estimators.inputs import REJECTED, check_shape, clip_bounds, image_size, layout_of
from art_vit.estimators.interface import Classifier
from art_vit.estimators.masks import MASKS_PER_SIDE, covering_masks
from art_vit.estimators.scores import ROUNDING, top_classes
from art_vit.estimators.token_dropping import TokenDropper
from art_vit.estimators.wrappers import (
    ProvingClassifier,
    VotingModule,
    log_mean_probabilities,
    one_graph_at_a_time,
    scores_of,
)
from art_vit.portable.families import UnsupportedModelError

# The rounds of a search for a failing pair double, up to this many pairs for each image.
_LONGEST_ROUND = 16


class _DoubleMasking(VotingModule):
    """A pair of masks is a row of two indices. One mask alone is a pair with itself."""

    def __init__(self, estimator: Classifier, sticker: int, masks_per_side: int, drop_tokens: bool | None) -> None:
        super().__init__(estimator)
        self.sticker = sticker
        self.masks_per_side = masks_per_side
        device = self.answers.device
        self.channels_first = layout_of(estimator)
        size = image_size(estimator)
        self.dropper = _dropper(self.estimator, drop_tokens)
        if drop_tokens is None and self.dropper is not None:
            shown = (~covering_masks(size, sticker, masks_per_side, self.dropper.patch)).flatten(1).float()
            if not (shown @ shown.T).all():
                self.dropper = None  # Two masks of whole patches would hide everything.
        patch = (1, 1) if self.dropper is None else self.dropper.patch
        self.masks = covering_masks(size, sticker, masks_per_side, patch).to(device)
        low, high = clip_bounds(estimator, device)
        self.grey = ((low + high) / 2).nan_to_num(0, 0, 0)
        # Objects tend to lie in the middle, so the masks there fail first.
        self.central_first = (self.masks * _nearness(size, device)).sum((1, 2)).argsort(descending=True, stable=True)
        if self.dropper is not None:
            self.hidden_patches = self.masks[:, :: patch[0], :: patch[1]].flatten(1)
            self.nearness = _nearness(self.dropper.grid, device).flatten()
            shown = (~self.hidden_patches).float()
            both_show = (shown @ shown.T).clamp_min(1)
            self.nb_kept = {"alone": int(both_show.diag().min()), "paired": int(both_show.min())}

    def masked(self, x: Tensor, pairs: Tensor, alone: bool, as_scores: bool) -> Tensor:
        """The model's logits or scores with one pair on each image. `alone` says that each is one mask twice."""
        hidden = self.masks.to(x.device)[pairs].any(1).unsqueeze(1 if self.channels_first else 3)
        # The whole proof rests on this line. A product with zero would let NaN and infinity through.
        painted = torch.where(hidden, self.grey.to(x.device), x)
        if self.dropper is None:
            return super().ask(painted) if as_scores else self.estimator.logits(painted).to(x.device)
        # Masks that overlap also lose the outermost patches, so that all pairs make sequences of one length.
        priority = self.nearness.to(x.device) - self.hidden_patches.to(x.device)[pairs].any(1).float()
        kept = priority.topk(self.nb_kept["alone" if alone else "paired"]).indices.sort().values
        return (self.dropper.scores if as_scores else self.dropper.logits)(painted, kept).to(x.device)

    def ask(self, x: Tensor) -> Tensor:
        return self.masked(x, x.new_zeros(len(x), 2, dtype=torch.long), alone=True, as_scores=True)

    def answer(self, x: Tensor) -> Tensor:
        scores = torch.cat([self._under_one_mask(rows, True, x) for rows in self._first_calls(x)])
        return self._decided(x, scores, self.scores_as_logits(scores))

    def differentiable(self, x: Tensor) -> Tensor:
        outputs = one_graph_at_a_time(x, [partial(self._under_one_mask, rows, False) for rows in self._first_calls(x)])
        return self._decided(x.detach(), outputs.detach(), self.outputs_as_logits(outputs))

    def certify(self, x: Tensor, labels: Tensor) -> Tensor:
        # Each mask alone. The leads must be wider than rounding, since `answer` will ask in other batches.
        order = self.central_first.to(x.device)
        leads = self._leads(x, labels, order[:, None].expand(len(x), -1, 2), alone=True, least=ROUNDING)
        proved = (leads >= 0).all(1)
        # Each pair, starting with those whose masks did most harm alone.
        pairs = torch.combinations(torch.arange(len(order), device=x.device))
        likeliest = leads[proved][:, pairs].sum(2).argsort(dim=1, stable=True)
        leads = self._leads(x[proved], labels[proved], order[pairs[likeliest]], alone=False, least=ROUNDING)
        return proved.index_put((proved,), (leads >= 0).all(1))

    def _first_calls(self, x: Tensor) -> Any:
        return self.calls(x, x.shape[0] * len(self.masks))

    def _under_one_mask(self, rows: Tensor, as_scores: bool, x: Tensor) -> Tensor:
        M = len(self.masks)
        return self.masked(x[rows // M], (rows % M)[:, None].expand(-1, 2), alone=True, as_scores=as_scores)

    def _decided(self, x: Tensor, scores: Tensor, logits: Tensor) -> Tensor:
        """The paper's algorithm 1, from the results (B·M, K) of its first round."""
        M = len(self.masks)
        votes = top_classes(scores).view(-1, M)
        agreement = (votes[:, :, None] == votes[:, None]).sum(2)
        answers = votes.gather(1, agreement.argmax(1, keepdim=True))[:, 0]
        # A mask that dissents may be the one that hides the sticker. Then no second mask changes its vote.
        with torch.no_grad():
            holds = self._hold_under_all_masks(x, votes, votes != answers[:, None])
        # Two masks that both hold share a pair, and so have the same vote.
        answers = torch.where(holds.any(1), votes.gather(1, holds.int().argmax(1, keepdim=True))[:, 0], answers)
        found = scores_of(answers, log_mean_probabilities(logits.unflatten(0, (-1, M))))
        return found.masked_fill((answers == REJECTED)[:, None], 0)

    def _hold_under_all_masks(self, x: Tensor, votes: Tensor, asked: Tensor) -> Tensor:
        """Which of the `asked` votes (B, M) no second mask changes."""
        M = len(self.masks)
        if torch.compiler.is_exporting():
            # A graph cannot skip an empty batch. A vote of the majority that holds changes no answer.
            asked = asked | (torch.arange(votes.numel(), device=x.device) == 0).view(-1, M)
        images, masks = asked.nonzero().unbind(1)
        others = (masks[:, None] + torch.arange(1, M, device=x.device)) % M
        pairs = torch.stack([masks[:, None].expand_as(others), others], dim=2)
        if torch.compiler.is_exporting():
            torch._check(images.shape[0] >= 1)
            scores = self.masked(x[images[:, None].expand_as(others).flatten()], pairs.flatten(0, 1), False, True)
            agree = top_classes(scores).view(-1, M - 1) == votes[images, masks][:, None]
        else:
            agree = self._leads(x, votes[images, masks], pairs, alone=False, images=images) >= 0
        return torch.zeros_like(votes).index_put((images, masks), agree.all(1).long()) > 0

    def _leads(
        self, x: Tensor, labels: Tensor, pairs: Tensor, alone: bool, least: float = 0, images: Tensor | None = None
    ) -> Tensor:
        """Try each label's pairs (N, T, 2) in their order, until one gives another label.

        :param least: A pair also fails if its lead is less than this share of the logits.
        :param images: The index of each label's image. By default, they are in the same order.
        :return: (N, T): by how much the label leads, or −1 where a pair failed or was not tried.
        """
        leads = x.new_full(pairs.shape[:2], -1)
        live = torch.arange(len(labels), device=x.device)
        images = live if images is None else images
        start = 0
        while len(live) and start < pairs.shape[1]:
            count = min(start + 1, _LONGEST_ROUND, pairs.shape[1] - start)
            for numbers in self.calls(x, len(live) * count):
                rows = live[numbers // count]
                turns = start + numbers % count
                scores = self.masked(x[images[rows]], pairs[rows, turns], alone, as_scores=True)
                best_two = self.scores_as_logits(scores).topk(2).values
                lead = best_two[:, 0] - best_two[:, 1]
                passes = (top_classes(scores) == labels[rows]) & (lead >= least * best_two[:, 0].abs().clamp_min(1))
                leads[rows, turns] = torch.where(passes, lead, -1)
            start += count
            live = live[(leads[live, :start] >= 0).all(1)]
        return leads


def _nearness(size: Sequence[int], device: torch.device) -> Tensor:
    """How near each place of a grid is to the middle, from 0 to below 1. None tie, so all runtimes rank them alike."""
    rows, columns = ((2 * torch.arange(length) + 1 - length) ** 2 for length in size)
    ranks = (rows[:, None] + columns).flatten().argsort(descending=True, stable=True).argsort()
    return (ranks / len(ranks)).view(*size).to(device)


def _dropper(estimator: Classifier, drop_tokens: bool | None) -> TokenDropper | None:
    if drop_tokens not in (None, True, False):
        raise UserError(f"`drop_tokens` must be None, True or False, not {drop_tokens!r}.")
    try:
        return None if drop_tokens is False else TokenDropper(estimator)
    except UnsupportedModelError as error:
        if drop_tokens:
            raise UnsupportedModelError(f"This model's tokens cannot be dropped. {error}") from error
        return None


class PatchCleanser(ProvingClassifier):
    """Classifies under masks, so that `certify` can prove that no sticker changes an answer.

    Its scores have the answer on top. Otherwise they follow the mean probability under single masks, as gradients do.

    :param classifier: Any deterministic ART classifier. Its own preprocessors see only masked images.
    :param sticker: The side of the largest square that the proof covers, in pixels of the classifier's input.
    :param masks_per_side: More masks are smaller and prove more. With k, an answer costs k² passes or more, and a proof
        k²(k² + 1)/2.
    :param drop_tokens: Whether a ViT leaves out the masked tokens, or sees grey. By default it does where it can.
    """

    def __init__(
        self,
        classifier: Classifier,
        sticker: int = 32,
        *,
        masks_per_side: int = MASKS_PER_SIDE,
        drop_tokens: bool | None = None,
    ) -> None:
        super().__init__(_DoubleMasking(classifier, sticker, masks_per_side, drop_tokens), classifier.nb_classes)

    @property
    def sticker(self) -> int:
        return int(self.model.sticker)

    @property
    def masks(self) -> Tensor:
        """(M, H, W), True where a pixel is hidden."""
        return self.model.masks.clone()

    @property
    def drops_tokens(self) -> bool:
        return self.model.dropper is not None

    @property
    def settings(self) -> dict[str, Any]:
        masks_per_side = int(self.model.masks_per_side)
        return {"sticker": self.sticker, "masks_per_side": masks_per_side, "drop_tokens": self.drops_tokens}

    @property
    def votes_needed(self) -> tuple[int, int]:
        M = len(self.model.masks)
        # A mask that dissents gets a second round.
        return 2 * M, M * (M + 1) // 2

    @property
    def is_deterministic(self) -> bool:
        """The masks draw nothing, and asking the classifier inside takes far fewer passes."""
        return not has_own_predict(self) and self.model.answers.is_deterministic

    def certify(self, x: np.ndarray, y: Any, batch_size: int = 32) -> np.ndarray:
        """For each image, whether `predict` gives its label with any sticker of up to `sticker` px, anywhere."""
        return self._proved(self.model.certify, x, y, batch_size)

    def masked_logits(self, x: Tensor, masks: Tensor) -> Tensor:
        """The `logits` of the classifier inside, differentiable and in its present mode, with masks on each image.

        :param masks: Indices into `self.masks`: (N,) for one mask on each image, or (N, 2) for a pair.
        """
        self.model.require_gradients()
        check_shape(self, tuple(x.shape))
        pairs = torch.as_tensor(masks, device=x.device).reshape(len(x), -1).expand(-1, 2)
        is_alone = pairs[:, 0] == pairs[:, 1]
        groups = {alone: (is_alone == alone).nonzero()[:, 0] for alone in (True, False)}
        parts = [self.model.masked(x[rows], pairs[rows], alone, False) for alone, rows in groups.items() if len(rows)]
        return torch.cat(parts)[torch.cat(list(groups.values())).argsort()]

    def _unseeded_model(self, copies: dict[int, Any]) -> nn.Module:
        return _DoubleMasking(self.estimator._unseeded_copy(copies), **self.settings)
