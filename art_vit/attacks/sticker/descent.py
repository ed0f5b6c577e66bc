"""A search with gradients over a sticker's place and its pixels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from art_vit.attacks.gradient.ensemble_attack import AttackedModel
from art_vit.attacks.gradient.gaps import ANY_CLASS, Pairs, Reading, unit_direction
from art_vit.attacks.gradient.quorum_attack import Outcome
from art_vit.attacks.sticker.attention import AttentionScores
from art_vit.attacks.sticker.canvas import Canvas, best_places
from art_vit.attacks.sticker.sticker_gaps import StickerGaps
from art_vit.threats.geometry import per_image

_MOMENTUM = 0.5
# The share of `nb_draws` that a step averages: in a trial or a texture, and in a descent of half the longest one.
_LEAST_DRAWS = 0.125
_HALF_DRAWS = 0.5
# Steps: of a trial, and of a texture.
_TRIAL_STEPS = 3
_TEXTURE_STEPS = 6
# The first step of a sticker that has a pattern already, as a share of the pixel range. Any other takes all of it.
_GENTLE = 0.5
# Stickers of each kind that get one pass, and of all kinds that then get a trial, for each of `nb_places`.
_SCREENED = 5
_TRIED = 1.5
_KINDS_OF_PATTERN = 4
_PASSES_IN_A_GRADIENT = 3
_NB_FINALISTS = 3
_NB_SLIDES = 4
# The layer whose attention a round draws, from 0 for the first to 1 for the last.
_DEPTHS = (1.0, 0.4, 0.7, 0.0)


@dataclass(frozen=True)
class Schedule:
    """The size of a search. `PatchFool` explains each number."""

    max_iter: int
    nb_places: int
    nb_rounds: int

    @property
    def half(self) -> int:
        return math.ceil(self.max_iter / 2)

    @property
    def nb_tried(self) -> int:
        return math.ceil(_TRIED * self.nb_places)

    @property
    def most_gradients(self) -> int:
        """For one image. The passes that need no gradient count in proportion."""
        nb_trials = self.nb_places + self.nb_tried + _NB_SLIDES
        steps = 2 * _TEXTURE_STEPS + nb_trials * _TRIAL_STEPS + _NB_FINALISTS * self.half + self.max_iter
        readings = _KINDS_OF_PATTERN * _SCREENED * self.nb_places + nb_trials + _NB_FINALISTS + 1
        return 2 + self.half + self.nb_rounds * (steps + readings // _PASSES_IN_A_GRADIENT)


class Stickers(NamedTuple):
    """As many for each image: all images' first stickers, then their second ones, and so on."""

    images: Tensor
    aims: Tensor
    places: Tensor
    pixels: Tensor
    gaps: Tensor

    @property
    def pairs(self) -> Pairs:
        return Pairs(self.images, self.aims)

    def only(self, rows: Tensor) -> Self:
        return type(self)(*(column[rows] for column in self))


def _joined(*groups: Stickers) -> Stickers:
    return Stickers(*map(torch.cat, zip(*groups, strict=True)))


class Descent(Outcome):
    """One search on a group of images.

    :param models: Those whose attention the stickers may draw.
    """

    def __init__(
        self,
        gaps: StickerGaps,
        models: Sequence[AttackedModel],
        canvas: Canvas,
        schedule: Schedule,
        generator: torch.Generator,
    ) -> None:
        super().__init__(gaps, canvas.clean)
        self._gaps: StickerGaps = gaps
        self._models = models
        self._canvas = canvas
        self._schedule = schedule
        self._generator = generator

    def run(self) -> Self:
        schedule = self._schedule
        clean = self._canvas.clean
        pairs = Pairs(self._images, self._gaps.aims(0))
        self._finish_clean(pairs)
        # With no open place, an image is proved.
        self.done |= ~self._gaps.open_places.flatten(1).any(1)
        gains = self._canvas.gains(self._directions(partial(self._towards, pairs), clean))
        # On a model that is not robust, the most sensitive place is nearly always enough.
        first = self._cut(clean, self._best_open(gains, 1))._replace(aims=pairs.classes)
        leaders = self._descended(first, schedule.half, draws=_HALF_DRAWS)
        for turn in range(schedule.nb_rounds):
            if self.done.all():
                break
            # New stickers get a short trial, and the best few a longer one.
            places = self._best_open(gains, 1 + (turn + 1) * schedule.nb_places)[-schedule.nb_places :]
            sensitive = self._descended(self._aimed(self._cut(clean, places), turn), _TRIAL_STEPS)
            patterns = self._aimed(self._patterns(turn, leaders), turn)
            screened = self._leading(self._descended(patterns, 0), schedule.nb_tried)
            tried = _joined(sensitive, self._descended(screened, _TRIAL_STEPS, size=_GENTLE))
            finalists = self._descended(self._leading(tried, _NB_FINALISTS), schedule.half, draws=_HALF_DRAWS)
            leaders = self._leading(_joined(leaders, finalists), 1)
            # The leader looks for a better place nearby, and gets the longest descent there.
            nearby = self._descended(self._slid(_joined(*[leaders] * _NB_SLIDES)), _TRIAL_STEPS, size=_GENTLE)
            longest = self._descended(self._leading(nearby, 1), schedule.max_iter, draws=1.0)
            leaders = self._leading(_joined(leaders, longest), 1)
        return self

    def _patterns(self, turn: int, leaders: Stickers) -> Stickers:
        """Stickers that need no gradient of their own, so that many places can be tried."""
        count = _SCREENED * self._schedule.nb_places
        own = _joined(*[leaders] * count)
        others = leaders.only((self._uniform(len(own.images)) * len(self._images)).long())
        places = partial(self._random_places, count)
        rivals = Pairs(self._images, self._gaps.rival(turn))
        groups = [
            # The leader at other places, and pieces of an image that has been turned into another class all over.
            own._replace(places=places().flatten(0, 1)),
            self._cut(self._texture(partial(self._towards, rivals), turn), places()),
        ]
        if len(self._images) > 1:
            # What works on one image often works on others.
            groups.append(others._replace(images=own.images))
        if self._attention:
            # A token that a sticker fills can take nearly all the attention, even where the image gets none.
            scores = self._attention[turn % len(self._attention)]
            depth = _DEPTHS[turn // len(self._attention) % len(_DEPTHS)]
            texture = self._texture(lambda _, x: unit_direction(scores.gradient(x, depth)), turn)
            groups.append(self._cut(texture, places(scores.grid)))
        return _joined(*groups)

    @cached_property
    def _attention(self) -> list[AttentionScores]:
        found = [AttentionScores(model, self._canvas.clean[:1]) for model in self._models]
        return [each for each in found if each.nb_layers]

    def _texture(self, direction: Callable[[Tensor, Tensor], Tensor], turn: int) -> Tensor:
        """The images after steps on all their pixels. Every other round starts from noise."""
        canvas = self._canvas
        x = canvas.low + (canvas.high - canvas.low) * self._uniform(*canvas.clean.shape) if turn % 2 else canvas.clean
        momentum = torch.zeros_like(x)
        for step in range(_TEXTURE_STEPS):
            momentum = self._directions(direction, x).add_(momentum, alpha=_MOMENTUM)
            x = x + _step_size(step, _TEXTURE_STEPS) * (canvas.high - canvas.low) * momentum.sign()
            x = x.clamp_(canvas.low, canvas.high)
        return x

    def _directions(self, direction: Callable[[Tensor, Tensor], Tensor], x: Tensor) -> Tensor:
        """`direction(rows, x[rows])` for the unbroken images, a batch at a time."""
        found = torch.zeros_like(x)
        for rows in self._unbroken_batches(self._images, self._images):
            found[rows] = direction(rows, x[rows])
        return found

    def _towards(self, pairs: Pairs, rows: Tensor, x: Tensor) -> Tensor:
        log_weights = x.new_zeros(self._gaps.nb_members, len(rows))
        return self._gaps.with_direction(pairs.only(rows), x, None, _LEAST_DRAWS, log_weights)[1]

    def _best_open(self, merit: Tensor, count: int, spacing: int | None = None) -> Tensor:
        return best_places(merit.masked_fill(~self._gaps.open_places, -torch.inf), count, spacing or self._canvas.side)

    def _random_places(self, count: int, grid: Sequence[int] | None = None) -> Tensor:
        """Distinct places (count, images, 2) while there are any, and those on the grid first."""
        merit = self._uniform(len(self._images), *self._canvas.nb_places)
        return self._best_open(merit if grid is None else merit + self._canvas.on_grid(grid), count, spacing=1)

    def _cut(self, x: Tensor, places: Tensor) -> Stickers:
        """Stickers that show the images `x` at the places (count, images, 2). They have no aims yet."""
        images = self._images.repeat(len(places))
        pixels = torch.cat([self._canvas.pixels_of(x, each) for each in places])
        gaps = pixels.new_full((len(pixels),), torch.inf)
        return Stickers(images, torch.full_like(images, ANY_CLASS), places.flatten(0, 1), pixels, gaps)

    def _aimed(self, stickers: Stickers, turn: int) -> Stickers:
        return stickers._replace(aims=self._gaps.aims_at(stickers.images, stickers.places, turn))

    def _slid(self, stickers: Stickers) -> Stickers:
        reach = math.ceil(self._canvas.side / 2)
        shifts = (self._uniform(*stickers.places.shape) * (2 * reach + 1)).long() - reach
        # One of each image's stickers stays where it is.
        shifts[: len(self._images)] = 0
        places = self._canvas.inside(stickers.places + shifts)
        pixels = self._canvas.slid(stickers.images, stickers.places, stickers.pixels, places)
        return stickers._replace(places=places, pixels=pixels)

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator).to(self._images.device)

    def _leading(self, stickers: Stickers, count: int) -> Stickers:
        nb_images = len(self._images)
        ranks = stickers.gaps.view(-1, nb_images).argsort(dim=0, stable=True)[:count]
        return stickers.only((ranks * nb_images + self._images).flatten())

    def _descended(self, stickers: Stickers, nb_steps: int, size: float = 1, draws: float | None = None) -> Stickers:
        """The stickers after so many steps, with their gaps. A fooled image's other stickers are skipped.

        :param size: The first step, as a share of the pixel range.
        :param draws: The share of a random model's `nb_draws` that a step averages. Without it, a step takes few and
            the gap is only estimated.
        """
        stickers = stickers._replace(pixels=stickers.pixels.clone(), gaps=torch.full_like(stickers.gaps, torch.inf))
        rows = self._gaps.open_places[stickers.images, *stickers.places.T].nonzero()[:, 0]
        for batch in self._unbroken_batches(rows, stickers.images):
            self._descend(stickers, batch, nb_steps, size, draws)
        return stickers

    def _descend(self, stickers: Stickers, rows: Tensor, nb_steps: int, size: float, draws: float | None) -> None:
        """Momentum steps that shrink along a cosine."""
        canvas = self._canvas
        gaps = self._gaps
        now = stickers.only(rows)
        momentum = torch.zeros_like(now.pixels)
        log_weights = momentum.new_zeros(gaps.nb_members, len(rows))
        for step in range(nb_steps):
            x = canvas.paste(now.images, now.places, now.pixels)
            windows = canvas.windows(now.places)
            reading, direction = gaps.with_direction(now.pairs, x, windows, draws or _LEAST_DRAWS, log_weights)
            momentum = canvas.cut(direction, now.places).add_(momentum, alpha=_MOMENTUM)
            if not gaps.is_sampled:
                _keep_better(stickers, rows, now.pixels, reading)
            if not gaps.is_sampled and self.note(now.pairs, x, reading):
                going = (~self.done[now.images]).nonzero()[:, 0]
                if not len(going):
                    return
                rows = rows[going]
                now = now.only(going)
                momentum = momentum[going]
                log_weights = log_weights[:, going]
            now.pixels.add_(momentum.sign(), alpha=size * _step_size(step, nb_steps)).clamp_(0, 1)
        x = canvas.paste(now.images, now.places, now.pixels)
        if gaps.is_sampled and draws is None:
            reading = gaps.estimate(now.pairs, x, canvas.windows(now.places))
        else:
            reading = gaps.at(now.pairs, x)
            self.note(now.pairs, x, reading)
        _keep_better(stickers, rows, now.pixels, reading)


def _keep_better(stickers: Stickers, rows: Tensor, pixels: Tensor, reading: Reading) -> None:
    is_better = per_image(reading.gap <= stickers.gaps[rows], pixels)
    stickers.pixels[rows] = torch.where(is_better, pixels, stickers.pixels[rows])
    stickers.gaps[rows] = torch.minimum(reading.gap, stickers.gaps[rows])


def _step_size(step: int, nb_steps: int) -> float:
    return (1 + math.cos(math.pi * step / nb_steps)) / 2
