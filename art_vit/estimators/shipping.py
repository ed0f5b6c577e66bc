"""`save_pretrained` and `to_module`: the ways in which a classifier leaves this process."""

import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import torch
from art.defences.preprocessor.preprocessor import PreprocessorPyTorch
from art.preprocessing.standardisation_mean_std import StandardisationMeanStd
from torch import Tensor, nn

from art_vit.defences import InputDefence
from art_vit.defences.ports import ported
from art_vit.estimators.base import PREDICT_STEPS, TensorClassifier, overrides
from art_vit.estimators.defended_model import DefendedModel
from art_vit.estimators.inputs import check_shape
from art_vit.estimators.precision import DTYPES
from art_vit.estimators.preprocessing import placed_on
from art_vit.estimators.runner import weight_dtype
from art_vit.estimators.saving import save_classifier


class ShippableClassifier(TensorClassifier):
    """An estimator that its weights, its processors and its rule describe in full."""

    def save_pretrained(self, folder: str | Path, *, own_module: bool = False) -> None:
        """Store the weights, preprocessing, class names and defences, and check that they load to the same scores.

        :param own_module: Store no architecture, even for a module of timm or transformers. Loading then needs `model`.
        """
        save_classifier(self, Path(folder).expanduser(), own_module)

    @torch.inference_mode(False)
    def to_module(self) -> "ServedModel":
        """A copy of all that `predict` does, as one module in eval mode. Its draws are fresh, whatever the seed."""
        return ServedModel(self._unseeded_copy({}), self).to(self.device).eval().requires_grad_(False)

    def check_shippable(self) -> None:
        """Refuse an estimator that does more than a copy of its parts would."""
        if overrides(self, *PREDICT_STEPS):
            raise TypeError(
                f"This {type(self).__name__} has a `predict` of its own, or a step of one, which would be lost. Move "
                "that logic into a defence."
            )

    def _unseeded_model(self, copies: dict[int, Any]) -> nn.Module:
        """A copy of `model`. Through `copies`, the memo of `deepcopy`, what shares its weights goes on sharing them."""
        raise NotImplementedError

    def _unseeded_copy(self, copies: dict[int, Any]) -> TensorClassifier:
        self.check_shippable()
        return TensorClassifier(
            self._unseeded_model(copies),
            nn.CrossEntropyLoss(),
            self.input_shape,
            self.nb_classes,
            channels_first=self.channels_first,
            clip_values=self.clip_values,
            preprocessing_defences=[_unseeded(step) for step in self.preprocessing_operations if step.apply_predict],
            postprocessing_defences=[_unseeded(s) for s in self.postprocessing_defences or [] if s.apply_predict],
            preprocessing=None,
            device=self.device,
        )


def _unseeded(step: Any) -> Any:
    """A copy of a processor, in torch where we have it so."""
    step = ported(copy.deepcopy(step))
    if type(step) is StandardisationMeanStd:
        return placed_on((step.mean, step.std), torch.device("cpu"))
    if isinstance(step, InputDefence):
        step.seed = None
        return step.bound_to(step.channels_first, None, 0)
    return step


def parts_of(classifier: TensorClassifier) -> Iterator[TensorClassifier]:
    """The classifier, and the members of an ensemble at any depth."""
    yield classifier
    if not isinstance(classifier.model, DefendedModel):
        for member in classifier.model.estimators:
            yield from parts_of(member)


def processors_of(classifier: TensorClassifier) -> list[Any]:
    return [*classifier.preprocessing_operations, *(classifier.postprocessing_defences or [])]


def modules_in(step: object) -> list[nn.Module]:
    """The networks that a user's processor holds."""
    return [value for value in vars(step).values() if isinstance(value, nn.Module)]


class ServedModel(nn.Module):
    """Pixels in, scores out, by the pipeline of `classifier`. Its attributes say what the pixels and the scores are."""

    def __init__(self, classifier: TensorClassifier, original: TensorClassifier) -> None:
        super().__init__()
        self.classifier = classifier
        parts = list(parts_of(classifier))
        networks = [part.model.plain for part in parts if isinstance(part.model, DefendedModel)]
        networks += [module for part in parts for step in processors_of(part) for module in modules_in(step)]
        self.networks = nn.ModuleList(networks)
        self.input_shape = tuple(original.input_shape)
        self.input_shapes = list(getattr(original, "input_shapes", [self.input_shape]))
        self.clip_values = copy.copy(original.clip_values)
        self.channels_first = original.channels_first
        self.class_names = copy.copy(original.class_names)
        self.reject_class = original.reject_class

    def forward(self, x: Tensor) -> Tensor:
        check_shape(self, tuple(x.shape))  # type: ignore[arg-type]
        return self.classifier.pipeline([x.float()]).to(x.device, torch.float32)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to` also reaches the processors and the tensors that they hold. Passes run in the weights' type."""
        super()._apply(fn, recurse)
        device = fn(torch.empty(0, device=self.classifier.device)).device
        precisions = {dtype: name for name, dtype in DTYPES.items()}
        for part in parts_of(self.classifier):
            part._device = device
            for step in processors_of(part):
                vars(step).update({name: fn(value) for name, value in vars(step).items() if isinstance(value, Tensor)})
                if isinstance(step, PreprocessorPyTorch):
                    step._device = device
            if isinstance(part.model, DefendedModel):
                part.model.device = device
                part.model.precision = precisions.get(weight_dtype(part.model.plain), "float32")
        return self
