"""Ensembles of ViTs and CNNs (Mahmood et al. 2021, section 5.1, https://arxiv.org/abs/2104.02610)."""

import math
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Any, Self

import torch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn

from art_vit.checks import check_choice
from art_vit.errors import UserError
from art_vit.estimators.base import TensorClassifier
from art_vit.estimators.classifier import VisionClassifier
from art_vit.estimators.composed import ComposedClassifier, ComposedModule, outputs
from art_vit.estimators.inputs import real_classes
from art_vit.estimators.scores import AsLogits, top_classes
from art_vit.estimators.views import as_tensor_classifier
from art_vit.models.loading import ModelLoadError, member_folders, stored_in
from art_vit.models.stored import StoredEnsemble
from art_vit.portable.images import check_same_data, resized
from art_vit.randomness import RandomStream, derive_seed
from art_vit.spelling import are_reordered

RULES = ("random", "majority", "consensus")


def check_compatible(members: Sequence[PyTorchClassifier]) -> None:
    """Require that one array of images and labels means the same to all, apart from its size."""
    check_same_data(members, [real_classes(member) for member in members])
    named = [list(names) for member in members if (names := getattr(member, "class_names", None)) is not None]
    if any(are_reordered(first, second) for first, second in combinations(named, 2)):
        raise UserError("The models must share their labels, but one has the classes of another in another order.")


def tally(logits: Tensor, rule: str) -> Tensor:
    """The members' logits (M, B, K) as the scores of a vote: log((votes + mean probability) / (M + 1)).

    A mean probability is below 1, so it only breaks ties, and it carries the gradient. Under consensus, a last column
    holds the score that only a unanimous class exceeds.
    """
    M, B, K = logits.shape
    votes = (top_classes(logits)[..., None] == torch.arange(K, device=logits.device)).sum(0)
    log_mean = logits.log_softmax(2).logsumexp(0) - math.log(M)
    scores = torch.logaddexp(votes.to(logits.dtype).log(), log_mean) - math.log(M + 1)
    if rule == "majority":
        return scores.masked_fill(votes.sum(1, keepdim=True) == 0, 0)  # All members reject the image.
    return torch.cat([scores, scores.new_full((B, 1), math.log(M / (M + 1)))], dim=1)


class _EnsembleModule(ComposedModule):
    def __init__(self, members: list[TensorClassifier], rule: str, seed: int | None) -> None:
        super().__init__(members)
        self.rule = rule
        self._stream = RandomStream(seed, "ensemble")
        self._as_logits = [AsLogits() for _ in members]

    def member_logits(self, index: int, x: Tensor) -> Tensor:
        member = self.estimators[index]
        scores = outputs(member, resized(x, member.input_shape, member.channels_first))
        # A gradient skips the postprocessors, so its scores say nothing about the kind that queries get.
        as_logits = AsLogits() if scores.requires_grad and member.postprocessing_defences else self._as_logits[index]
        return as_logits(scores).to(x.device)

    def forward(self, x: Tensor) -> Tensor:
        M = len(self.estimators)
        x = x.float()
        if self.rule != "random":
            return tally(torch.stack([self.member_logits(index, x) for index in range(M)]), self.rule)
        generator = self._stream.generator(torch.device("cpu"))
        if M == 1:
            return self.member_logits(0, x)  # A draw among one would look like a random model.
        chosen = torch.randint(M, (x.shape[0],), generator=generator, device="cpu")
        if torch.compiler.is_exporting():
            # A graph cannot depend on the draw, so every member sees every image.
            each = torch.stack([self.member_logits(index, x) for index in range(M)])
            return each.gather(0, chosen[None, :, None].expand_as(each[:1]))[0]
        logits = x.new_zeros(len(x), self.estimators[0].nb_classes)
        for index in chosen.unique().tolist():
            rows = (chosen == index).nonzero()[:, 0].to(x.device)
            logits = logits.index_put((rows,), self.member_logits(index, x[rows]))
        return logits


class Ensemble(ComposedClassifier):
    """Several classifiers as one. Each keeps its own size, normalisation, defences and device.

    :param rule: `"random"` draws a member for each image. `"majority"` votes, and gives a tie to the higher mean
        probability. `"consensus"` rejects unless all agree: `predict` then has one more column, `reject_class`.
    :param input_shape: By default the first member's. Images of any member's shape are accepted too.
    """

    def __init__(
        self,
        members: Sequence[PyTorchClassifier],
        rule: str = "random",
        *,
        seed: int | None = None,
        input_shape: tuple[int, ...] | None = None,
    ) -> None:
        check_choice("rule", rule, RULES)
        if not isinstance(members, Sequence) or not members:
            raise UserError("`members` must be a list of at least one classifier.")
        views = [as_tensor_classifier(member) for member in members]
        if any(view.reject_class is not None for view in views):
            raise UserError("A member must always answer, so it cannot be a consensus ensemble itself.")
        check_compatible(views)
        first = views[0]
        shape = tuple(input_shape or first.input_shape)
        nb_classes = first.nb_classes + (rule == "consensus")
        super().__init__(_EnsembleModule(views, rule, seed), nn.CrossEntropyLoss(), shape, nb_classes)
        self.members = list(members)
        self.input_shapes = [self.input_shape, *(tuple(view.input_shape) for view in views)]
        self.reject_class = first.nb_classes if rule == "consensus" else None

    @classmethod
    def from_pretrained(
        cls, folder: str | Path, *, models: Sequence[Any] | None = None, seed: int | None = None, **kwargs: Any
    ) -> Self:
        """Load what `save_pretrained` stored. Other arguments go to each member's `VisionClassifier.from_pretrained`.

        :param models: For each member, the module of your own that its weights fill, or None.
        """
        folder = Path(folder).expanduser()
        stored = stored_in(folder) if folder.is_dir() else None
        if not isinstance(stored, StoredEnsemble):
            raise ModelLoadError(
                f"{folder} is not a folder with an ensemble. To load a single model, use "
                "`VisionClassifier.from_pretrained`."
            )
        if models is not None and len(models) != stored.nb_members:
            raise UserError(f"`models` needs a module or None for each of the {stored.nb_members} members.")
        members = []
        for index, member in enumerate(member_folders(folder, stored)):
            own = None if models is None else models[index]
            own_seed = None if seed is None else derive_seed(seed, "member", index)
            members.append(load_classifier(member, model=own, seed=own_seed, **kwargs))
        ensemble = cls(members, stored.rule, seed=seed, input_shape=stored.input_shape)
        ensemble._describe_like(stored)
        return ensemble

    @property
    def rule(self) -> str:
        return self.model.rule

    def check_shippable(self) -> None:
        super().check_shippable()
        if self.preprocessing_operations or self.postprocessing_defences:
            raise UserError("Processors that were set on the ensemble itself would be lost. Give them to its members.")

    def _unseeded_model(self, copies: dict[int, Any]) -> nn.Module:
        return _EnsembleModule([member._unseeded_copy(copies) for member in self.model.estimators], self.rule, None)

    def __getstate__(self) -> dict[str, Any]:
        # A stock member would leave its weights in a file on this machine, and its view does not.
        return {**super().__getstate__(), "members": list(self.model.estimators)}


def load_classifier(name: str | Path, *, model: Any = None, **kwargs: Any) -> VisionClassifier | Ensemble:
    """`from_pretrained` of the class that the name calls for. For an ensemble, `model` is its `models`."""
    folder = Path(name).expanduser()
    if folder.is_dir() and isinstance(stored_in(folder), StoredEnsemble):
        return Ensemble.from_pretrained(folder, models=model, **kwargs)
    return VisionClassifier.from_pretrained(name, model=model, **kwargs)


def at_size(estimator: PyTorchClassifier, shape: Sequence[int]) -> PyTorchClassifier:
    """The estimator, for images of another size."""
    return (
        estimator if tuple(estimator.input_shape) == tuple(shape) else Ensemble([estimator], input_shape=tuple(shape))
    )
