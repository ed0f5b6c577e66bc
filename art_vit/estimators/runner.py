"""One way of running a user's module: with given defences, in one dtype, eager or compiled."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from art_vit.defences.base import GeneratorSource, ModelDefence
from art_vit.models.backbone import Backbone
from art_vit.models.last_block import LastBlock
from art_vit.models.recomputation import Conditions, recomputing_faithfully
from art_vit.models.sites import BatchDraws, Draws, Sampler, Source, draw_afresh
from art_vit.models.twin import CastWeights, Mode, held_in_mode, lock_of, make_twin


def weight_dtype(module: nn.Module) -> torch.dtype:
    return next((p.dtype for p in module.parameters() if p.is_floating_point()), torch.float32)


def logits_of(output: Any) -> Tensor:
    """The logits in whatever a model returns."""
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    if logits is None and isinstance(output, Mapping) and len(output) == 1:
        logits = next(iter(output.values()))
    if isinstance(logits, tuple | list):
        logits = logits[0]
    if not isinstance(logits, Tensor):
        raise TypeError(
            f"The model returned a {type(output).__name__} with no logits in it. Return a tensor, a tuple that starts "
            "with one, or a dict or an object with `logits`."
        )
    return (logits.reshape(-1, 1) if logits.dim() < 2 else logits).float()


def _forward_with_draws(module: nn.Module, draws: Draws, x: Tensor, prepared: list[Tensor]) -> Tensor:
    draws.begin(x.shape[0], list(prepared))
    return logits_of(module(x))


class Runner:
    """Uses the user's module itself where it can, and a twin where something has to change.

    :param opened: Find the known model inside even without a defence, so that its attention can be read.
    :param twinned: Make a twin even where nothing else needs one, so that its last block can skip tokens.
    """

    def __init__(
        self,
        plain: nn.Module,
        defences: Sequence[tuple[ModelDefence, GeneratorSource]],
        dtype: torch.dtype,
        nb_classes: int,
        opened: bool,
        twinned: bool = False,
    ) -> None:
        # Weights that were made in `inference_mode` cannot enter a graph, but their copies can.
        casts = dtype != weight_dtype(plain) or any(weight.is_inference() for weight in plain.parameters())
        self._plain = plain
        self.dtype = dtype
        self.module = make_twin(plain) if defences or opened or casts or twinned else plain
        self.backbone = Backbone(self.module) if defences or opened else None
        self._draws = self.backbone.draws if self.backbone else Draws()
        for defence, generator in defences:
            assert self.backbone is not None
            try:
                defence.attach(self.backbone, generator)
            except ValueError as error:
                raise type(error)(f"{defence!r}: {error}") from error
        self._cast = CastWeights(self.module, dtype, nb_classes) if casts else None
        self._last_block = None if self.module is plain else LastBlock(self.module)
        self._modules = list(self.module.modules())
        self._proven = self.backbone is None
        self._samplers: dict[torch.Size, list[tuple[Sampler, tuple[int, ...]]]] = {}
        self._compiled: dict[str, Callable[..., Tensor]] = {}

    def __call__(
        self,
        x: Tensor,
        mode: Mode,
        compile_options: Mapping[str, Any] | None = None,
        *,
        chunk_size: int | None = None,
        skips: bool = False,
    ) -> Tensor:
        """:param skips: Leave out the tokens of the last block that cannot reach the logits."""
        if self._cast is not None:
            self._cast.refresh()
        run = self._eager if compile_options is None else partial(self._run_compiled, options=compile_options)
        with held_in_mode(self._modules, mode), recomputing_faithfully(partial(self._present_conditions, mode)):
            if self._last_block is not None:
                self._last_block.prepare_pass(skips)
            # Always a copy: some models normalise their input in place.
            if chunk_size is None or len(x) <= chunk_size:
                return run(x.to(self.dtype, copy=True), draw_afresh)
            draws = BatchDraws(len(x))
            start = 0
            parts = []
            for chunk in x.split(chunk_size):
                parts.append(run(chunk.to(self.dtype, copy=True), draws.for_chunk(start, len(chunk))))
                start += len(chunk)
            self._draws.begin(0)  # frees the batch's draws
            return torch.cat(parts)

    def _present_conditions(self, mode: Mode) -> Conditions:
        same_draws = self._draws.bookmark()

        @contextmanager
        def conditions() -> Iterator[None]:
            with lock_of(self._plain), held_in_mode(self._modules, mode), same_draws():
                yield

        return conditions

    def _eager(self, x: Tensor, source: Source) -> Tensor:
        self._draws.begin(x.shape[0], source=source)  # `len` would fix the batch size of an exported graph
        with nullcontext() if self._proven or self.backbone is None else self.backbone.proving_sites():
            logits = logits_of(self.module(x))
        self._proven = True
        return logits

    def _run_compiled(self, x: Tensor, source: Source, options: Mapping[str, Any]) -> Tensor:
        if x.shape[1:] not in self._samplers:
            if self.backbone is not None:
                with torch.no_grad():
                    self._eager(x[:1].clone(), draw_afresh)
            self._samplers[x.shape[1:]] = self._draws.log
        prepared = [source(sample, (len(x) * shape[0], *shape[1:])) for sample, shape in self._samplers[x.shape[1:]]]
        if repr(options) not in self._compiled:
            # Dynamo limits the graphs of one code object, so each runner gets a copy of its own.
            function = FunctionType(_forward_with_draws.__code__.replace(), globals())
            self._compiled[repr(options)] = torch.compile(function, **options)
        # A CUDA graph writes its next result over this one.
        return self._compiled[repr(options)](self.module, self._draws, x, prepared).clone()
