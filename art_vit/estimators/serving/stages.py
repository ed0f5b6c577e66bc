"""The stages that an image passes in a served model. Each draws from unseeded streams of its own."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
from art.defences.postprocessor import Postprocessor
from art.defences.preprocessor.preprocessor import Preprocessor, PreprocessorPyTorch
from torch import Tensor, nn

from art_vit.defences import InputDefence, ModelDefence
from art_vit.defences.foreign import OnProbabilities, StandInGradient
from art_vit.estimators.inputs import to_tensor
from art_vit.estimators.preprocessing import placed_on, preprocess
from art_vit.estimators.runner import Runner, weight_dtype
from art_vit.estimators.serving.in_torch import in_torch
from art_vit.estimators.single_score import as_two_logits
from art_vit.models.twin import Mode, lock_of
from art_vit.randomness import RandomStream


class Stage(nn.Module):
    """A stage that may draw random numbers. `name` is what a refusal calls it."""

    name: str
    streams: list[RandomStream]


class Normalisation(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("std", std)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


class Processing(Stage):
    """A copy of one preprocessor or postprocessor."""

    def __init__(self, defence: Preprocessor | Postprocessor, single_score: bool = False) -> None:
        super().__init__()
        while type(defence) is StandInGradient:
            defence = defence.inner
        self.defence = defence = copy.deepcopy(defence)
        self.name = type(defence.inner if type(defence) is OnProbabilities else defence).__name__
        self.streams = [RandomStream(None)]
        if isinstance(defence, InputDefence):
            defence.seed = None
            defence._stream = self.streams[0]
        # ART's postprocessors treat a single score in ways of their own.
        self._has_port = in_torch(defence) is not None and not single_score
        self.networks = nn.ModuleList(value for value in vars(defence).values() if isinstance(value, nn.Module))

    @property
    def runs_in_numpy(self) -> bool:
        return not self._has_port and not isinstance(self.defence, PreprocessorPyTorch)

    def forward(self, x: Tensor) -> Tensor:
        port = in_torch(self.defence)
        if self._has_port and port is not None:
            return port(self.defence, x, self.streams[0].generator(x.device))
        if isinstance(self.defence, Preprocessor):
            return preprocess([placed_on(self.defence, x.device)], x, None, fit=False)[0]
        return to_tensor(self.defence(x.numpy(force=True).copy()), x.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to` also reaches the tensors that a user's defence holds."""
        vars(self.defence).update({k: fn(v) for k, v in vars(self.defence).items() if isinstance(v, Tensor)})
        return super()._apply(fn, recurse)

    def extra_repr(self) -> str:
        return self.name


class Network(Stage):
    """A model with the defences inside it. They live in a twin, which is built again after a copy or a move."""

    def __init__(self, model: nn.Module, defences: Sequence[ModelDefence], nb_classes: int) -> None:
        super().__init__()
        self.model = model
        self.defences = list(defences)
        self.nb_classes = nb_classes
        self.name = "+".join(type(defence).__name__ for defence in defences) or f"The model {type(model).__name__}"
        self.streams = [RandomStream(None) for _ in defences]
        self._built: tuple[object, Runner] | None = None

    def forward(self, x: Tensor) -> Tensor:
        with lock_of(self.model):
            return self._runner(x.device)(x, Mode(self.training, weight_gradients=True))

    def expose_twin(self, device: torch.device) -> None:
        """Make the twin the child, since `torch.export` follows only registered modules. It cannot be copied then."""
        runner = self._runner(device)
        self.model = runner.module
        self._built = self._conditions(device), runner

    def _conditions(self, device: torch.device) -> object:
        return self.model, weight_dtype(self.model), device

    def _runner(self, device: torch.device) -> Runner:
        conditions = self._conditions(device)
        if self._built is None or self._built[0] != conditions:
            generators = [partial(stream.generator, device) for stream in self.streams]
            defences = list(zip(self.defences, generators, strict=True))
            self._built = conditions, Runner(self.model, defences, weight_dtype(self.model), self.nb_classes, False)
        return self._built[1]

    def extra_repr(self) -> str:
        return f"defences={self.defences}"

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_built": None}


class TwoLogits(nn.Module):
    def __init__(self, from_probability: bool) -> None:
        super().__init__()
        self.from_probability = from_probability

    def forward(self, score: Tensor) -> Tensor:
        return as_two_logits(score, self.from_probability)


class Logarithm(nn.Module):
    def forward(self, probabilities: Tensor) -> Tensor:
        return probabilities.clamp_min(torch.finfo(torch.float32).tiny).log()
