"""What the label and the score attack by regression share: rounds of large probes, whose size is found on the way."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from art_vit.attacks.base import DEFAULT_EPS
from art_vit.attacks.query.confirmation import confirm, confirm_clean
from art_vit.attacks.query.patch_waves import PatchWaves, usual_patch_size
from art_vit.attacks.query.query_attack import QueryAttack
from art_vit.attacks.query.search import Search
from art_vit.attacks.query.sensitivity import Sensitivity, SmoothSensitivity
from art_vit.attacks.settings import Count, Positive, one_of, with_settings, within
from art_vit.errors import UserError
from art_vit.threats.geometry import per_image, steepest, unit

# The probes' root mean square change of a pixel, as shares of the pixel range.
_FIRST_SIZE = 0.08
_LEAST_SIZE = 0.01
LARGEST_SIZE = 0.4
# Every other probe is larger by this factor, and the rest are smaller by it.
_SIZE_TRIAL = 1.3
_PROBES_TO_COMPARE_SIZES = 8
# Between the two sizes' correlations, where the size is wrong.
_USUAL_DIFFERENCE = 0.1
_MOST_PROBES = 128
_LARGEST_PATCH = 64
_LEAST_GROUP = 128
# Each image's smooth basis takes about 4 MB.
_SMOOTH_GROUP = 64

Ask = Callable[[Tensor, Tensor], Tensor]


@with_settings
class RegressionAttack(QueryAttack):
    """Asks about large random changes, and finds by regression which of them move the answer towards its goal.

    The images of one call teach it together how large the probes should be, how coarse, and of what patterns, so it
    is stronger on many images than on one. It goes on past the first wrong answer, until one example has been
    answered wrongly 63 times running. The probes leave the radius, and the examples keep to it. Each round tries two
    sizes of probe, and moves towards the one whose answers were predicted better.

    :param max_iter: The rounds. Each has about √`max_queries` probes, and at most 128.
    :param basis: `"patches"` learns the probes' patterns as above. `"smooth"` probes with smooth changes of each
        image's brightness, colour and sharpness. It suits hardened models, and needs no other images.
    :param patch_size: The side of the model's patches, if it is a ViT with unusual ones. It helps, but is not needed.
        The guess is 4 for images of 32 pixels, and 16 from 128 pixels.
    """

    _takes_large_steps = True

    eps: Positive = DEFAULT_EPS
    norm: float | str = np.inf
    basis: Annotated[str, one_of("patches", "smooth")] = "patches"
    patch_size: Annotated[Count, within(1, _LARGEST_PATCH)] | None = None

    def _group_size(self) -> int:
        if self.basis == "smooth":
            return _SMOOTH_GROUP
        # A small batch, chosen to save memory in the model, must not leave fewer images to learn from.
        return max(super()._group_size(), _LEAST_GROUP)

    def _check_params(self) -> None:
        super()._check_params()
        if self.patch_size is not None and self.basis != "patches":
            raise UserError('`patch_size` shapes the probes of basis="patches" only.')


class Regression(ABC):
    """One run on a group of images. All get the same probes, so making them and regressing on them costs little."""

    def __init__(self, attack: RegressionAttack, search: Search) -> None:
        n, C, H, W = search.clean.shape
        self.search = search
        self.budget = attack.max_queries // attack.repeats
        self.size = min(max(_FIRST_SIZE * search.span, search.pixel_eps), LARGEST_SIZE * search.span)
        self._sensitivity: Sensitivity | SmoothSensitivity
        if attack.basis == "smooth":
            self._sensitivity = SmoothSensitivity(search.clean)
        else:
            waves = PatchWaves((C, H, W), attack.patch_size or usual_patch_size(H, W), search.device)
            self._sensitivity = Sensitivity(waves, n, self.budget // 2, search.device)
        # Any direction is better than none, until the answers show one.
        self._first_guess = 1e-12 * self._sensitivity.probes(1, search.signs)
        # Whether the latest answer to each image's example, or at first to the image, was wrong.
        self.example_fools = search.done.clone()
        self._directions = torch.empty_like(search.clean)
        self._update_directions(search.everyone)

    def run(self, rounds: Iterable[int]) -> Tensor:
        """The example of each image."""
        search = self.search
        nb_probes = min(4 * max(1, round(math.sqrt(self.budget) / 4)), _MOST_PROBES)
        confirm_clean(search)
        nb_images = len(search.clean)
        for index in rounds:
            self._before_round(index)
            ids = search.active(search.left() > nb_probes)
            if not len(ids):
                break
            self._sensitivity.retire(nb_images - len(ids))
            nb_images = len(ids)
            self._probe(ids, nb_probes, progress=min(1.0, index * (nb_probes + 2) / self.budget))
            self.example_fools[ids] = confirm(search, ids, self._examples(ids))
        return self._examples(search.everyone)

    @abstractmethod
    def _responses(self, ids: Tensor, changes: Tensor, progress: float) -> Tensor:
        """How far each of `changes` moves each image's answer towards the goal, with a variance near 1."""

    def _before_round(self, index: int) -> None:  # noqa: B027
        """Prepare a round of probes, which may take queries."""

    def _nb_changes(self, nb_probes: int) -> int:
        return nb_probes

    def _answers(self, ask: Ask, ids: Tensor, centres: Tensor, changes: Tensor, widths: Tensor | None = None) -> Tensor:
        """Return the answers (images, changes) at each centre plus each change, times the image's width."""
        search = self.search
        answers = []
        for part in torch.arange(len(ids) * len(changes), device=search.device).split(search.batch_size):
            rows = part // len(changes)
            payers = ids[rows]
            points = self._sensitivity.pixels(payers, changes.index_select(0, part % len(changes)))
            if widths is not None:
                points.mul_(per_image(widths[rows], points))
            points = search.on_free_pixels(payers, points).add_(centres.index_select(0, rows))
            answers.append(ask(payers, search.clip(points)))
        return torch.cat(answers).unflatten(0, (len(ids), len(changes)))

    def _probe(self, ids: Tensor, nb_probes: int, progress: float) -> None:
        sensitivity = self._sensitivity
        probes = sensitivity.probes(self._nb_changes(nb_probes), self.search.signs)
        changes = sensitivity.shared(probes) * (self.size / _SIZE_TRIAL)
        changes[1::2] *= _SIZE_TRIAL**2
        responses = self._responses(ids, changes, progress)
        self._resize(unit(sensitivity.predictions(ids, probes)), responses)
        sensitivity.observe(ids, probes, responses)
        self._update_directions(ids)

    def _resize(self, predicted: Tensor, responses: Tensor) -> None:
        """Move towards the size whose responses the earlier rounds foretell better, as far as that is no chance.

        Too small, and the defence's noise hides them. Too large, and the model is far from linear.
        """
        if responses.shape[1] < _PROBES_TO_COMPARE_SIZES:
            return
        foretold, seen = (unit(torch.stack([values[:, ::2], values[:, 1::2]])) for values in (predicted, responses))
        # Each probe's part in its size's correlation. The images share the probes, so only these are independent.
        parts = (foretold * seen).sum(1)
        smaller, larger, variance = torch.cat([parts.sum(1), parts.var(1).sum(0, True) * parts.shape[1]]).tolist()
        trust = _USUAL_DIFFERENCE**2 / (_USUAL_DIFFERENCE**2 + variance)
        span = self.search.span
        size = self.size * math.exp(2 * trust * (larger - smaller))
        self.size = min(max(size, _LEAST_SIZE * span), LARGEST_SIZE * span)

    def _update_directions(self, ids: Tensor) -> None:
        coefficients = unit(self._sensitivity.gradients[ids] + self._first_guess)
        pixels = self._sensitivity.pixels(ids, self._sensitivity.shared(coefficients))
        self._directions[ids] = unit(self.search.on_free_pixels(ids, pixels))

    def _examples(self, ids: Tensor) -> Tensor:
        search = self.search
        return search.clip(search.clean[ids].add_(steepest(self._directions[ids], search.order), alpha=search.eps))

    def _offsets(self, ids: Tensor) -> Tensor:
        """Return changes of length `eps` to probe around. Pixels whose sign is in doubt move less than that."""
        direction = self._directions[ids]
        if self.search.order == math.inf:
            direction = direction.mul_(math.sqrt(direction[0].numel())).clamp_(-1, 1)
        return direction.mul_(self.search.eps)
