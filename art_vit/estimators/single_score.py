"""Models that tell two classes apart by one score, which is a logit or a probability."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from art_vit.models.switches import without_compiling

BINARY_LOSSES = (nn.BCELoss, nn.BCEWithLogitsLoss)
CLASS_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiMarginLoss)

_SQUASHING = {"sigmoid", "hardsigmoid", "_softmax", "_log_softmax", "reciprocal", "exp", "erf"}
_LINEAR = {"addmm", "mm", "mv", "convolution"}


class _Squashing(TorchDispatchMode):
    """Sees whether a sigmoid or the like comes after the last linear layer."""

    def __init__(self, nb_images: int) -> None:
        super().__init__()
        self.nb_images = nb_images
        self.comes_last = False
        self.sigmoid: tuple[Tensor, Tensor] | None = None  # the last one's input and output

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.__name__.split(".")[0].removesuffix("_")
        if name in _LINEAR:
            self.comes_last = False
        elif name in _SQUASHING and result.numel() in (self.nb_images, 2 * self.nb_images):
            self.comes_last = True
            self.sigmoid = (args[0], result) if func is torch.ops.aten.sigmoid.default else None
        return result


class SingleScore:
    """Turns one model's single score into the logits of both classes.

    :param is_probability: None where that is yet to be seen. A score outside 0…1 settles it as a logit for good.
    """

    def __init__(self, is_probability: bool | None = None) -> None:
        self.is_probability = is_probability

    def observed(self, model: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """`model(x)`, from which the kind of score is learnt. By their values, small logits pass for probabilities."""
        with without_compiling(), _Squashing(len(x)) as squashing:
            scores = model(x)
        if self.is_probability is None or scores.shape[1:] != (1,):
            self.is_probability = squashing.comes_last and scores.shape[1:] == (1,)
        if self.is_probability and squashing.sigmoid is not None:
            logit, probability = (tensor.reshape(-1, 1).float() for tensor in squashing.sigmoid)
            if torch.equal(probability, scores):
                # A sigmoid rounds to 1 above 17, and neither the logit nor its gradient could be had back from that.
                vars(scores)["before_sigmoid"] = logit
        return scores

    def paired(self, scores: Tensor) -> Tensor:
        """Scores (N, 1) as logits (N, 2). Any others stay as they are."""
        if scores.shape[1:] != (1,):
            return scores
        if self.is_probability and not torch.compiler.is_exporting() and ((scores < 0) | (scores > 1)).any():
            self.is_probability = False
        if "before_sigmoid" in vars(scores):
            return as_two_logits(vars(scores)["before_sigmoid"].to(scores.device), is_probability=False)
        return as_two_logits(scores, bool(self.is_probability))


def as_two_logits(scores: Tensor, is_probability: bool) -> Tensor:
    if is_probability:
        tiny = torch.finfo(torch.float32).tiny
        scores = scores.clamp_min(tiny).log() - (1 - scores).clamp_min(tiny).log()
    return torch.cat([torch.zeros_like(scores), scores], dim=1)
