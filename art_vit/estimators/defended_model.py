"""The module behind `VisionClassifier.model`."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from art_vit.defences import ModelDefence, PatchDrop
from art_vit.errors import UserError
from art_vit.estimators.chunks import Chunks
from art_vit.estimators.gradients import wants_weight_gradients
from art_vit.estimators.meter import count_passes
from art_vit.estimators.precision import current_dtype, with_scaled_gradients
from art_vit.estimators.runner import Runner, weight_dtype
from art_vit.estimators.single_score import SingleScore
from art_vit.models.attention import AttentionRecorder
from art_vit.models.last_block import may_have_unread_tokens, skipping_is_allowed
from art_vit.models.rollout import attention_rollout
from art_vit.models.switches import without_compiling
from art_vit.models.twin import Mode, lock_of
from art_vit.randomness import RandomStream


class _ThreadsMode(threading.local):
    """Each thread has its own, so that one thread's `fit` does not put another's `predict` in train mode."""

    mode = Mode()


class DefendedModel(nn.Module):
    """The user's module, `plain`, with the defences inside it switched on, in the chosen precision.

    `plain` is no registered child, so whatever ART does to this module (`eval`, `zero_grad`, `to`) stops here.
    Parameters, the state dict and other attributes are `plain`'s own.
    """

    plain: nn.Module
    # Whether a single score for two classes leaves the module as two logits.
    pairs_single_score = False
    _chunks: Chunks

    def __init__(
        self,
        plain: nn.Module,
        defences: Sequence[ModelDefence],
        *,
        nb_classes: int,
        device: torch.device,
        precision: str,
        seed: int | None,
        compile_options: Mapping[str, Any] | None,
        cuda_graphs: bool,
    ) -> None:
        vars(self)["_thread"] = _ThreadsMode()
        super().__init__()
        if sum(isinstance(defence, PatchDrop) for defence in defences) > 1:
            raise UserError("A model takes one PatchDrop. Give a single one with the combined rate.")
        with torch.inference_mode(False):
            vars(self)["plain"] = plain.to(device)
        self.defences = tuple(defences)
        self.nb_classes = nb_classes
        self.device = device
        self.precision = precision
        self.compile_options = compile_options
        self.cuda_graphs = cuda_graphs
        self.training = False
        self.single_score = SingleScore()
        self._streams = [RandomStream(seed, "defence", type(d).__name__, i) for i, d in enumerate(defences)]
        self._runners: dict[tuple[torch.dtype, bool, bool], Runner] = {}
        self._built_from: list[object] = []

    @property
    def training(self) -> bool:
        return self._thread.mode.training

    @training.setter
    def training(self, training: bool) -> None:
        self._thread.mode = Mode(training)

    def set_layers(self, kinds: tuple[type, ...], training: bool) -> None:
        """Hold these kinds of layer in a mode of their own, until the next `train` or `eval`."""
        mode = self._thread.mode
        self._thread.mode = mode._replace(layers=(*mode.layers, (kinds, training)))

    def use_float32(self) -> None:
        """Leave half precision for good, and free its weights."""
        self.precision = "float32"
        self._runners = {}

    def forward(self, x: Tensor) -> Tensor:
        mode = self._thread.mode._replace(weight_gradients=self.training or wants_weight_gradients(x))
        with self._one_pass():
            if mode.weight_gradients or mode.layers:
                return self._run(self._runner(weight_dtype(self.plain)), x, mode, None)
            options = self.compile_options
            is_tracked = torch.is_grad_enabled() and x.requires_grad
            if self.cuda_graphs and not is_tracked:
                options = {**(options or {}), "mode": "reduce-overhead"}
            dtype = current_dtype(self.precision)
            if not self._allows_shortcuts(x):
                return self._run(self._runner(dtype), x, mode, options, skips=skipping_is_allowed())
            skips = (is_tracked or skipping_is_allowed()) and may_have_unread_tokens(self.plain)
            chunk_size = self._chunks.size(x, dtype) if self.device.type == "cpu" else None
            return self._run(self._runner(dtype, twinned=skips), x, mode, options, chunk_size=chunk_size, skips=skips)

    def is_large(self, image_shape: tuple[int, ...]) -> bool:
        with lock_of(self.plain):
            self._notice_changes()
            return self._chunks.is_large(image_shape)

    def _allows_shortcuts(self, x: Tensor) -> bool:
        # A user's own defence may draw once for a whole batch.
        has_known_defences = all(type(defence).__module__.startswith("art_vit.") for defence in self.defences)
        return has_known_defences and self._chunks.allow_shortcuts(x)

    def with_rollout(self, x: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """The logits, and the attention rollout (B, 1, *size) of the same pass."""
        with self._one_pass():
            runner = self._runner(current_dtype(self.precision), opened=True)
            assert runner.backbone is not None
            runner.backbone.require("attention")
            with AttentionRecorder() as recorder:
                logits = self._run(runner, x, Mode(), None)
            return self.single_score.paired(logits), attention_rollout(runner.backbone, recorder.maps, size).to(
                x.device
            )

    def activations(self, x: Tensor, layer: str) -> Tensor:
        outputs: list[Any] = []
        with self._one_pass(), without_compiling():
            runner = self._runner(torch.float32)
            root = getattr(runner.module, "_orig_mod", runner.module)
            with root.get_submodule(layer).register_forward_hook(lambda _, __, output: outputs.append(output)):
                self._run(runner, x, Mode(), None)
        if not outputs:
            raise UserError(f"The model never calls its layer {layer!r}. Name one of that layer's children.")
        return outputs[-1] if isinstance(outputs[-1], Tensor) else outputs[-1][0]

    @contextmanager
    def _one_pass(self) -> Iterator[None]:
        # What a pass builds or caches in `inference_mode` could never enter a later gradient.
        records = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        with lock_of(self.plain), torch.inference_mode(False), torch.set_grad_enabled(records):
            self._notice_changes()
            yield

    def _run(
        self,
        runner: Runner,
        x: Tensor,
        mode: Mode,
        compile_options: Mapping[str, Any] | None,
        *,
        chunk_size: int | None = None,
        skips: bool = False,
    ) -> Tensor:
        count_passes(x.shape[0])
        kind = self.single_score.is_probability
        observed = self.nb_classes == 2 and len(x) > 0 and (kind is None or (kind and compile_options is None))
        if observed:
            compile_options = chunk_size = None
        run: Callable[[Tensor], Tensor] = partial(
            runner, mode=mode, compile_options=compile_options, chunk_size=chunk_size, skips=skips
        )
        if runner.dtype == torch.float16 and torch.is_grad_enabled() and x.requires_grad and not mode.weight_gradients:
            run = partial(with_scaled_gradients, run)
        logits = self.single_score.observed(run, x.to(self.device)) if observed else run(x.to(self.device))
        logits = self._checked(logits).to(x.device)
        return self.single_score.paired(logits) if self.pairs_single_score else logits

    def _checked(self, logits: Tensor) -> Tensor:
        one_logit_for_two = self.nb_classes == 2 and logits.shape[1] == 1
        if logits.dim() != 2 or not (logits.shape[1] == self.nb_classes or one_logit_for_two):
            raise UserError(
                f"`nb_classes` is {self.nb_classes}, but the model returns shape {tuple(logits.shape)}. "
                "It must return one score for each class."
            )
        return logits

    def _notice_changes(self) -> None:
        # A twin shares weights but not structure, and the user may have swapped a layer since.
        structure = [*self.plain.modules(), weight_dtype(self.plain)]
        if structure != self._built_from:
            self._runners, self._built_from, self._chunks = {}, structure, Chunks(self.plain)

    def _runner(self, dtype: torch.dtype, opened: bool = False, twinned: bool = False) -> Runner:
        is_opened = opened or bool(self.defences)
        twinned = twinned and not is_opened and dtype == weight_dtype(self.plain)
        key = dtype, is_opened, twinned
        if key not in self._runners:
            generators = [partial(stream.generator, self.device) for stream in self._streams]
            defences = list(zip(self.defences, generators, strict=True))
            self._runners[key] = Runner(self.plain, defences, dtype, self.nb_classes, opened, twinned)
        return self._runners[key]

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return self.plain.named_parameters(*args, **kwargs)

    def named_modules(self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Iterator[Any]:
        yield prefix, self
        # A parent passes a `memo`, and must not reach the user's layers.
        if memo is None:
            yield from list(self.plain.named_modules(None, prefix, remove_duplicate))[1:]

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.plain.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.plain.load_state_dict(*args, **kwargs)

    def extra_repr(self) -> str:
        return f"{type(self.plain).__name__}, defences={list(self.defences)}, precision={self.precision!r}"

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) if name.startswith("_") or name == "plain" else getattr(self.plain, name)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_runners": {}, "_built_from": [], "_chunks": None, "_thread": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"single_score": SingleScore(), **state, "_thread": _ThreadsMode()})
