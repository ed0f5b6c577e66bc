"""The module behind `VisionClassifier.model`."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from art_vit.defences import ModelDefence, PatchDrop
from art_vit.estimators.precision import current_dtype, with_scaled_gradients
from art_vit.estimators.runner import Runner, weight_dtype
from art_vit.models.attention import AttentionRecorder
from art_vit.models.rollout import attention_rollout
from art_vit.randomness import RandomStream


class DefendedModel(nn.Module):
    """The user's module, `plain`, with the defences inside it switched on, in the chosen precision.

    `plain` is no registered child, so whatever ART does to this module (`eval`, `zero_grad`, `to`) stops here.
    Parameters, the state dict and other attributes are `plain`'s own.
    """

    plain: nn.Module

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
        super().__init__()
        if sum(isinstance(defence, PatchDrop) for defence in defences) > 1:
            raise ValueError("A model takes one PatchDrop. Give a single one with the combined rate.")
        vars(self)["plain"] = plain.to(device)
        self.defences = tuple(defences)
        self.nb_classes = nb_classes
        self.device = device
        self.precision = precision
        self.compile_options = compile_options
        self.cuda_graphs = cuda_graphs
        self.training = False
        self._streams = [RandomStream(seed, "defence", type(d).__name__, i) for i, d in enumerate(defences)]
        self._runners: dict[tuple[torch.dtype, bool], Runner] = {}
        self._built_from: list[object] = []

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            return self._checked(self._runner(weight_dtype(self.plain))(x.to(self.device), training=True)).to(x.device)
        options = self.compile_options
        if self.cuda_graphs and not (torch.is_grad_enabled() and x.requires_grad):
            options = {**(options or {}), "mode": "reduce-overhead"}
        return self._run(self._runner(current_dtype(self.precision)), x, options)

    def with_rollout(self, x: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """The logits, and the attention rollout (B, 1, *size) of the same pass."""
        runner = self._runner(current_dtype(self.precision), opened=True)
        assert runner.backbone is not None
        runner.backbone.require("attention")
        with AttentionRecorder() as recorder:
            logits = self._run(runner, x, None)
        return logits, attention_rollout(runner.backbone, recorder.maps, size).to(x.device)

    def activations(self, x: Tensor, layer: str) -> Tensor:
        runner = self._runner(torch.float32)
        root = getattr(runner.module, "_orig_mod", runner.module)
        outputs: list[Any] = []
        hook = root.get_submodule(layer).register_forward_hook(lambda _, __, output: outputs.append(output))
        try:
            with torch.compiler.set_stance("force_eager"):
                self._run(runner, x, None)
        finally:
            hook.remove()
        if not outputs:
            raise ValueError(f"The model never calls its layer {layer!r}. Name one of that layer's children.")
        return outputs[-1] if isinstance(outputs[-1], Tensor) else outputs[-1][0]

    def _run(self, runner: Runner, x: Tensor, compile_options: Mapping[str, Any] | None) -> Tensor:
        run = partial(runner, compile_options=compile_options)
        scaled = runner.dtype == torch.float16 and torch.is_grad_enabled() and x.requires_grad
        logits = with_scaled_gradients(run, x.to(self.device)) if scaled else run(x.to(self.device))
        return self._checked(logits).to(x.device)

    def _checked(self, logits: Tensor) -> Tensor:
        one_logit_for_two = self.nb_classes == 2 and logits.shape[1] == 1
        if logits.dim() != 2 or not (logits.shape[1] == self.nb_classes or one_logit_for_two):
            raise ValueError(
                f"`nb_classes` is {self.nb_classes}, but the model returns shape {tuple(logits.shape)}. "
                "It must return one score for each class."
            )
        return logits

    def _runner(self, dtype: torch.dtype, opened: bool = False) -> Runner:
        # A twin shares weights but not structure, and the user may have swapped a layer since.
        structure = [*self.plain.modules(), weight_dtype(self.plain)]
        if structure != self._built_from:
            self._runners, self._built_from = {}, structure
        key = dtype, opened or bool(self.defences)
        if key not in self._runners:
            generators = [partial(stream.generator, self.device) for stream in self._streams]
            defences = list(zip(self.defences, generators, strict=True))
            self._runners[key] = Runner(self.plain, defences, dtype, self.nb_classes, opened)
        return self._runners[key]

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return self.plain.named_parameters(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.plain.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.plain.load_state_dict(*args, **kwargs)

    def extra_repr(self) -> str:
        return f"{type(self.plain).__name__}, defences={list(self.defences)}, precision={self.precision!r}"

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) if name.startswith("_") or name == "plain" else getattr(self.plain, name)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_runners": {}, "_built_from": []}
