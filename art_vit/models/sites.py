"""The wrapper modules that put a defence inside a twin, and the draws that they share."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor, nn

from art_vit.models.attention import KeyMasker
from art_vit.models.families import UnsupportedModelError

Effect = Callable[[Tensor], Tensor]
Sampler = Callable[[tuple[int, ...]], Tensor]
Source = Callable[[Sampler, tuple[int, ...]], Tensor]


def draw_afresh(sampler: Sampler, shape: tuple[int, ...]) -> Tensor:
    return sampler(shape)


class BatchDraws:
    """Keeps the draws of one pass over a whole batch, so that it gets the same ones in any chunks, and if repeated."""

    def __init__(self, nb_images: int) -> None:
        self._nb_images = nb_images
        self._drawn: defaultdict[Sampler, list[Tensor]] = defaultdict(list)

    def for_chunk(self, start: int, count: int, is_recomputed: bool = False) -> Source:
        """A source for `count` images, which starts at the first draw.

        :param is_recomputed: A checkpoint runs parts of the pass again, in any order.
        """
        turns: Counter[Sampler] = Counter()

        def source(sampler: Sampler, shape: tuple[int, ...]) -> Tensor:
            drawn = self._drawn[sampler]
            if is_recomputed and len(drawn) != 1:
                raise UnsupportedModelError(
                    "With gradient checkpointing, a defended layer may run only once in a pass. Switch checkpointing "
                    "off."
                )
            turn = 0 if is_recomputed else turns[sampler]
            turns[sampler] += 1
            is_whole = count == self._nb_images
            if turn == len(drawn):
                drawn.append(sampler(shape if is_whole else (shape[0] // count * self._nb_images, *shape[1:])))
            if is_whole:
                return drawn[turn]
            rows = shape[0] // count
            return drawn[turn][rows * start : rows * (start + count)]

        return source


class Draws:
    """The random choices of one forward pass.

    Eager code samples where it needs to. A private generator cannot be used in compiled code, so there the same
    samplers run beforehand, in the order that `log` noted in an eager pass.
    """

    def __init__(self) -> None:
        self.begin(0)

    def begin(self, nb_images: int, prepared: list[Tensor] | None = None, source: Source = draw_afresh) -> None:
        self.source = source
        self.nb_images = nb_images
        self.prepared = prepared
        self.is_repeating = False
        self.log: list[tuple[Sampler, tuple[int, ...]]] = []
        self.kept: Tensor | None = None  # (B, P), where patches are masked
        self.routes: list[tuple[Tensor, int]] = []  # for each gather of patches: its index, and how many there were

    def take(self, sampler: Sampler, shape: tuple[int, ...]) -> Tensor:
        if self.prepared is not None:
            return self.prepared.pop(0)
        self.log.append((sampler, shape))
        return self.source(sampler, shape)

    def bookmark(self, source: Source) -> Callable[[], AbstractContextManager[None]]:
        """A context for later, in which parts of the pass that has just ended run again and draw from `source`."""
        nb_images = self.nb_images
        kept = self.kept

        @contextmanager
        def again() -> Iterator[None]:
            present = vars(self).copy()
            self.begin(nb_images, source=source)
            self.kept = kept
            self.is_repeating = True
            try:
                yield
            finally:
                vars(self).update(present)

        return again


class Site(nn.Module):
    """Stands where `inner` stood, and passes on the attributes that the model reads from it."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("inner"), name)


class OutputSite(Site):
    def __init__(self, inner: nn.Module, effect: Effect) -> None:
        super().__init__(inner)
        self.effect = effect

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self.inner(*args, **kwargs)
        return (self.effect(output[0]), *output[1:]) if isinstance(output, tuple) else self.effect(output)


class InputSite(OutputSite):
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.inner(self.effect(x), *args, **kwargs)


class MaskedAttention(Site):
    def __init__(self, inner: nn.Module, draws: Draws) -> None:
        super().__init__(inner)
        self.draws = draws

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        kept = self.draws.kept
        if kept is not None:
            masker = KeyMasker(kept)
            with masker:
                output = self.inner(*args, **kwargs)
            if masker.applied:
                return output
        raise UnsupportedModelError(
            "Patches cannot be dropped: the family's `tokens` module did not run first, or the attention uses neither "
            "`scaled_dot_product_attention` nor a softmax over (B, heads, N, N)."
        )
