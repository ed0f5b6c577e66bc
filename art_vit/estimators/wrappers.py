"""What the classifiers with a proof share: each lets a deterministic classifier vote on many versions of an image."""

import contextvars
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from art_vit.errors import UserError
from art_vit.estimators.base import PREDICT_STEPS, has_own_predict, overrides
from art_vit.estimators.classifier import VisionClassifier
from art_vit.estimators.composed import ComposedClassifier, ComposedModule, device_of
from art_vit.estimators.consistency import InconsistentModelError
from art_vit.estimators.inputs import check_shape, checked_images, class_indices, in_batches, real_classes, to_tensor
from art_vit.estimators.interface import Classifier
from art_vit.estimators.precision import full_precision
from art_vit.estimators.premises import VoidProofError, check_model
from art_vit.estimators.remote import RemoteClassifier
from art_vit.estimators.saving import save_classifier
from art_vit.estimators.scores import AsLogits
from art_vit.estimators.stored_defences import restored_defence
from art_vit.estimators.trial import any_images
from art_vit.estimators.views import Answers, as_tensor_classifier
from art_vit.models.loading import ModelLoadError, stored_in
from art_vit.models.stored import StoredClassifier, StoredDefence

# However few the images, a call of the model may take this many values: 27 images of 224 px.
_VALUES_PER_CALL = 2**22
_NO_SETTINGS = ("self", "classifier", "seed")
UNREPEATABLE = (
    "The model did not repeat its answers, so nothing is proved. It is random, it had an outage, or it was changed."
)


class VotingModule(ComposedModule):
    """Its votes are always taken in float32, so that a proof and a later answer rest on the same function."""

    def __init__(self, estimator: Classifier) -> None:
        self.estimator: Any = estimator if has_own_predict(estimator) else as_tensor_classifier(estimator)
        super().__init__([self.estimator])
        self.input_shape = tuple(estimator.input_shape)
        if len(self.input_shape) != 3:
            raise UserError(f"This needs images with three axes, but the model takes the shape {self.input_shape}.")
        self.answers = Answers(self.estimator)
        # A gradient skips the postprocessors, so its scores may be of another kind than those of queries.
        self.scores_as_logits = AsLogits()
        self.outputs_as_logits = AsLogits()

    def forward(self, x: Tensor, as_logits: bool = False) -> Tensor:
        check_shape(self, tuple(x.shape))  # type: ignore[arg-type]
        if as_logits or (torch.is_grad_enabled() and x.requires_grad):
            self.require_gradients()
            return self.differentiable(x.float())
        if torch.compiler.is_exporting():
            return self.answer(x.float())
        with self.voting():
            return self.answer(x.float())

    @contextmanager
    def voting(self) -> Iterator[None]:
        with torch.no_grad(), full_precision(), torch.autocast(device_of(self.estimator).type, enabled=False):
            yield

    def answer(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def differentiable(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def ask(self, x: Tensor) -> Tensor:
        """The scores of one vote for each image."""
        # `Answers` checks the batch's length, which would fix it in an exported graph.
        return (self.estimator.scores if torch.compiler.is_exporting() else self.answers)(x).to(x.device)

    def require_gradients(self) -> None:
        if not self.answers.can_be_watched:
            raise UserError(f"The {type(self.estimator).__name__} inside can only be queried, and has no gradients.")

    def calls(self, x: Tensor, nb_votes: int) -> Sequence[Tensor]:
        """The numbers of so many votes on the batch `x`, in groups that bound the memory of one call of the model."""
        numbers = torch.arange(nb_votes, device=x.device)
        if torch.compiler.is_exporting():
            return [numbers]
        return numbers.split(max(1, len(x), _VALUES_PER_CALL // math.prod(self.input_shape)))


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, calls: Sequence[Callable[[Tensor], Tensor]]) -> Tensor:
        parts = [call(x) for call in calls]
        ctx.save_for_backward(x)
        # On a GPU the backward pass runs in another thread, which would not see the meter or the precision.
        ctx.settings = calls, [len(part) for part in parts], contextvars.copy_context()
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        calls, sizes, context = ctx.settings
        x = ctx.saved_tensors[0].detach().requires_grad_()
        total = torch.zeros_like(x)
        with torch.enable_grad():
            for call, part in zip(calls, gradient.split(sizes), strict=True):
                outputs = context.run(call, x)
                if outputs.requires_grad:
                    total += torch.autograd.grad(outputs, x, part, materialize_grads=True)[0]
        return total, None


def one_graph_at_a_time(x: Tensor, calls: Sequence[Callable[[Tensor], Tensor]]) -> Tensor:
    """The joined results of `calls` on `x`. They run again in the backward pass, so memory does not grow with them."""
    return calls[0](x) if len(calls) == 1 else _Recomputed.apply(x, calls)


def scores_of(answers: Tensor, log_mean: Tensor) -> Tensor:
    """log((2 · the one-hot answer + the mean probability) / 3): the answer is on top, and the mean guides attacks."""
    is_answer = answers[:, None] == torch.arange(log_mean.shape[1], device=answers.device)
    return torch.where(is_answer, (2 + log_mean.exp()).log(), log_mean) - math.log(3)


def log_mean_probabilities(logits: Tensor) -> Tensor:
    """(B, votes, K) to (B, K)."""
    return logits.log_softmax(2).logsumexp(1) - math.log(logits.shape[1])


def saved_defences(name: object) -> tuple[StoredDefence, ...]:
    """Those that a folder holds for a single model."""
    is_local = isinstance(name, str | Path) and Path(name).expanduser().is_dir()
    stored = stored_in(Path(str(name)).expanduser()) if is_local else None
    return stored.estimator.defences if isinstance(stored, StoredClassifier) else ()


class ProvingClassifier(ComposedClassifier):
    """A classifier that can prove its answers. `estimator` is the one inside."""

    has_exact_proof = True

    def __init__(self, module: VotingModule, nb_classes: int) -> None:
        super().__init__(module, nn.CrossEntropyLoss(), module.input_shape, nb_classes)
        self.reject_class = module.answers.reject_class
        self.other_class = getattr(module.estimator, "other_class", None)
        self.why_no_gradients = getattr(module.estimator, "why_no_gradients", None)
        self._check_premises(any_images(self, 2).numpy(force=True))

    @classmethod
    def from_pretrained(cls, folder: str | Path, *, seed: int | None = None, **kwargs: Any) -> Self:
        """Load what `save_pretrained` stored. Other arguments go to `VisionClassifier.from_pretrained`."""
        *inner, own = saved_defences(folder) or [None]
        if own is None or own.name != cls.__name__:
            raise ModelLoadError(
                f"{folder} is not a folder with a {cls.__name__}. Open it with `load_classifier`, and wrap that."
            )
        cls.check_settings(own.settings)
        if "defences" not in kwargs:
            kwargs["defences"] = [restored_defence(each, kwargs.get("defence_classes", ())) for each in inner if each]
        return cls.built(VisionClassifier.from_pretrained(folder, **kwargs), own.settings, seed)

    @classmethod
    def check_settings(cls, settings: Mapping[str, Any]) -> None:
        """A seed is none of them, since whoever reads it would know the draws."""
        known = [name for name in inspect.signature(cls.__init__).parameters if name not in _NO_SETTINGS]
        for name in settings:
            if name not in known:
                raise UserError(f"{cls.__name__} has no setting {name!r:.40}. It has {', '.join(known)}.")

    @classmethod
    def built(cls, classifier: Classifier, settings: Mapping[str, Any], seed: int | None) -> Self:
        draws = {"seed": seed} if "seed" in inspect.signature(cls.__init__).parameters else {}
        return cls(classifier, **settings, **draws)  # type: ignore[arg-type]

    @property
    def estimator(self) -> Any:
        return self.model.estimator

    @property
    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, less the classifier and the seed."""
        raise NotImplementedError

    @property
    def votes_needed(self) -> tuple[int, int]:
        """About how many passes of the classifier inside an answer takes, and how many a proof."""
        raise NotImplementedError

    @property
    def defences(self) -> list[Any]:
        """Its own settings, and then the defences inside it."""
        return [self.stored(), *getattr(self.estimator, "defences", [])]

    @property
    def only_answers(self) -> bool:  # type: ignore[override]
        return not self.model.answers.can_be_watched

    def logits(self, x: Tensor) -> Tensor:
        """The function whose gradients attacks get, and the same one where no gradient is asked for."""
        return self.model(self._prepared(x.to(self.device)), as_logits=not self.only_answers)

    def stored(self) -> StoredDefence:
        kind = next(kind for kind in type(self).__mro__ if ProvingClassifier in kind.__bases__)
        return StoredDefence(name=kind.__name__, settings=self.settings)

    def save_pretrained(self, folder: str | Path, *, own_module: bool = False) -> None:
        """Store the classifier inside, with a note by which the folder opens as this one."""
        self.check_shippable()
        if isinstance(self.estimator, ComposedClassifier):
            raise UserError(
                f"A {type(self).__name__} around a {type(self.estimator).__name__} cannot be saved. Save that, and "
                "wrap it again when it is loaded."
            )
        save_classifier(self.estimator, Path(folder).expanduser(), own_module, self.stored())

    def set_params(self, **kwargs: Any) -> None:
        for name in "preprocessing", "preprocessing_defences", "postprocessing_defences":
            if steps := kwargs.get(name):
                first = steps[0] if isinstance(steps, list) else steps
                raise self._outer_step_error(f"the {type(first).__name__} in `{name}`")
        super().set_params(**kwargs)

    def check_shippable(self) -> None:
        super().check_shippable()
        self._check_no_outer_steps()
        if self.only_answers:
            raise UserError(
                f"This {type(self).__name__} cannot be saved or served, since the {type(self.estimator).__name__} "
                "inside can only be queried. Wrap that again where it is used."
            )

    def _proved(self, prove: Callable[[Tensor, Tensor], Tensor], x: Any, y: Any, batch_size: int) -> np.ndarray:
        """Check the images, the labels and the premises, and then run `prove` on each batch."""
        images = checked_images(self, x)
        labels = torch.from_numpy(class_indices(y, real_classes(self), len(images))).to(self.device)
        if not len(images):
            return np.zeros(0, bool)
        # Noise shows best between images of two classes.
        self._check_premises(images[[0, int((labels != labels[0]).int().argmax()) or -1]])

        def prove_all() -> np.ndarray:
            batches = zip(in_batches(images, batch_size, self.device), labels.split(batch_size), strict=True)
            with self.model.voting():
                return np.concatenate([prove(batch, own).numpy(force=True) for batch, own in batches])

        found = prove_all()
        if not self.only_answers:
            return found
        # A proof is a long run of one answer, and so is an outage. A black box must therefore give it twice.
        again = prove_all()
        if self.has_exact_proof and (found != again).any():
            raise InconsistentModelError(UNREPEATABLE)
        return found & again

    def _check_premises(self, x: np.ndarray) -> None:
        """Check before each proof, since the model may have been changed, or may vary only on real images."""
        self._check_no_outer_steps()
        if len(x):
            with self.model.voting():
                check_model(self.model.ask, self.estimator, to_tensor(x[[0, -1]], self.device), type(self).__name__)

    def _check_no_outer_steps(self) -> None:
        for step in *self.preprocessing_operations, *(self.preprocessing_defences or []):
            raise self._outer_step_error(type(step).__name__)
        for step in self.postprocessing_defences or []:
            raise self._outer_step_error(type(step).__name__)
        if overrides(self, *PREDICT_STEPS, "pipeline") or self.model._forward_pre_hooks:
            raise self._outer_step_error("a hook or a `predict` of your own")

    def _outer_step_error(self, step: str) -> VoidProofError:
        return VoidProofError(
            f"A step outside {type(self).__name__}, here {step}, would void its proof. Give the step to the classifier "
            "inside."
        )


def endpoint_of(estimator: Classifier) -> RemoteClassifier | None:
    """The endpoint that gets the estimator's queries, if there is one."""
    if isinstance(estimator, ProvingClassifier):
        return endpoint_of(estimator.estimator)
    return estimator if isinstance(estimator, RemoteClassifier) else None


def with_endpoint(estimator: Classifier, endpoint: RemoteClassifier) -> Classifier:
    """The same wrappers around another copy of their endpoint."""
    if isinstance(estimator, ProvingClassifier):
        return estimator.built(with_endpoint(estimator.estimator, endpoint), estimator.settings, None)
    return endpoint
