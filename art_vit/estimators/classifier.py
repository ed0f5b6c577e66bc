"""`VisionClassifier`, the drop-in for ART's `PyTorchClassifier`."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from art.data_generators import DataGenerator, PyTorchDataGenerator
from art.defences.postprocessor import Postprocessor
from art.defences.preprocessor.preprocessor import Preprocessor
from art.estimators.estimator import NeuralNetworkMixin
from torch import Tensor, nn

from art_vit.checks import check_seed, suggestion
from art_vit.defences import AAA, Defence, InputDefence, ModelDefence
from art_vit.errors import UserError
from art_vit.estimators.defended_model import DefendedModel
from art_vit.estimators.fitting import fitting
from art_vit.estimators.gradients import differentiating, ordinary
from art_vit.estimators.inputs import (
    check_one_label_each,
    check_pixels,
    checked_images,
    explaining_shape,
    in_batches,
    to_tensor,
)
from art_vit.estimators.precision import current_dtype, resolve_precision
from art_vit.estimators.preprocessing import Normalise, as_given, placed_on
from art_vit.estimators.shipping import ShippableClassifier
from art_vit.estimators.single_score import BINARY_LOSSES, CLASS_LOSSES
from art_vit.estimators.stored_defences import restored_defence
from art_vit.estimators.trial import any_images, try_out
from art_vit.models import ModelLoadError, Pretrained, load_pretrained
from art_vit.models.shapes import check_input_shape
from art_vit.models.twin import lock_of
from art_vit.portable.rollout import has_attention
from art_vit.portable.twin import uncompiled
from art_vit.randomness import seeded


class VisionClassifier(ShippableClassifier):
    """A `PyTorchClassifier` with random defences, attention rollout and a fast path. ART's arguments come first.

    :param defences: Any of `art_vit.defences`, and ART's preprocessors and postprocessors.
    :param seed: The seed of the defences' private generators. By default, fresh entropy.
    :param precision: `"float32"`, `"bfloat16"`, `"float16"`, or `"auto"` for the fastest that the device does well.
    :param device: Any torch device. It overrides `device_type`. As in ART, the model is moved there.
    :param compile: Run the model through `torch.compile`; a dict gives its options.
    :param cuda_graphs: Also replay forward passes as CUDA graphs.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: nn.Module | None = None,
        input_shape: tuple[int, ...] | None = None,
        nb_classes: int | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        use_amp: bool = False,
        opt_level: str = "O1",
        loss_scale: float | str | None = "dynamic",
        channels_first: bool = True,
        clip_values: Any = (0.0, 1.0),
        preprocessing_defences: Preprocessor | list[Preprocessor] | None = None,
        postprocessing_defences: Postprocessor | list[Postprocessor] | None = None,
        preprocessing: Any = (0.0, 1.0),
        device_type: str = "gpu",
        *,
        defences: Defence | Sequence[Defence] | None = None,
        seed: int | None = None,
        precision: str = "float32",
        device: torch.device | str | None = None,
        compile: bool | Mapping[str, Any] = False,
        cuda_graphs: bool = False,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"`model` must be a torch module, not {model!r}. For a name, use `from_pretrained`.")
        if input_shape is None or nb_classes is None:
            raise UserError("Give `input_shape`, such as (3, 224, 224), and `nb_classes`, or use `from_pretrained`.")
        check_input_shape(input_shape)
        check_seed(seed)
        device = _usable_device(device, device_type)
        if cuda_graphs and device.type != "cuda":
            raise UserError(f"`cuda_graphs` needs a CUDA device, but the estimator runs on {device}.")
        added = _listed(defences)
        for defence in added:
            if not isinstance(defence, ModelDefence | Preprocessor | Postprocessor):
                raise TypeError(f"`defences` takes objects such as PatchDrop(0.05), not {defence!r}.")
        inside = [defence for defence in added if isinstance(defence, ModelDefence)]
        before = as_given(_listed(preprocessing_defences))
        after = _listed(postprocessing_defences)
        before += [defence for defence in added if isinstance(defence, Preprocessor)]
        after += [defence for defence in added if isinstance(defence, Postprocessor)]
        if any(isinstance(step, ModelDefence) for step in before + after):
            raise TypeError("A defence inside the model is no pre- or postprocessor. Pass it in `defences`.")
        is_added = [step in added for step in before + after]
        before = [
            placed_on(step.bound_to(channels_first, seed, position) if isinstance(step, InputDefence) else step, device)
            for position, step in enumerate(before)
        ]
        if isinstance(model, DefendedModel):
            inside = [*model.defences, *inside]
            model = model.plain
        chosen = resolve_precision(precision, device)
        defended = DefendedModel(model, inside, nb_classes=nb_classes, device=device, precision=chosen, seed=seed)
        super().__init__(
            defended,
            nn.CrossEntropyLoss() if loss is None else loss,
            tuple(input_shape),
            nb_classes,
            optimizer,
            use_amp,
            opt_level,
            loss_scale,
            channels_first,
            clip_values,
            before or None,
            after or None,
            placed_on(preprocessing, device),
            "gpu" if device.type == "cuda" else "cpu",
            device=device,
        )
        self.seed = seed
        defended.pairs_single_score = isinstance(self.loss, CLASS_LOSSES)
        if isinstance(self.loss, BINARY_LOSSES):
            defended.single_score.is_probability = isinstance(self.loss, nn.BCELoss)
        self.added_processors = list(itertools.compress(before + after, is_added))
        self._layer_names = self.layer_names  # ART's trainers read this.
        if added or self.precision != "float32":
            try_out(self, may_fall_back=precision == "auto")
        # Only now, so that the trial compiles nothing.
        if isinstance(compile, Mapping) or compile or cuda_graphs:
            defended.compile_options = dict(compile) if isinstance(compile, Mapping) else {}
        defended.cuda_graphs = cuda_graphs

    @classmethod
    def from_pretrained(
        cls,
        name: str | Path | Pretrained,
        *,
        class_names: Sequence[str] | None = None,
        templates: str | Sequence[str] | None = None,
        model_args: Mapping[str, Any] | None = None,
        model: nn.Module | None = None,
        defence_classes: Sequence[type] = (),
        **kwargs: Any,
    ) -> Self:
        """Load a timm name, a Hugging Face repository or a local folder. It takes images in 0…1.

        A folder from `save_pretrained` brings its own range and its defences, which `defences` replaces.
        `model_args` go to `timm.create_model`, and the rest to the constructor, where `precision` is now `"auto"`.

        :param class_names: The classes that a CLIP or SigLIP is to tell apart, or the names of another model's outputs.
        :param templates: For a CLIP or SigLIP, sentences with `{}` for the class. By default "This is a photo of {}."
        :param model: The module to fill, where the folder holds the weights of a class of your own.
        :param defence_classes: Your own classes among the folder's defences. None is ever imported.
        """
        if isinstance(name, Pretrained) and model is not None:
            raise UserError("A `Pretrained` has its module already. Leave out `model`.")
        loaded = name if isinstance(name, Pretrained) else load_pretrained(name, model=model, **(model_args or {}))
        loaded = loaded.with_classes(class_names, templates)
        if not loaded.nb_classes:
            raise ModelLoadError(f"{name} has no classification head. Train one with `art-vit finetune`.")
        found = {
            "input_shape": loaded.input_shape,
            "nb_classes": max(2, loaded.nb_classes),  # A single score tells two classes apart.
            "preprocessing": (loaded.mean, loaded.std),
            "precision": "auto",
        }
        stored = loaded.estimator
        if stored is not None:
            found |= {
                "clip_values": stored.clip_values,
                "channels_first": stored.channels_first,
                "loss": getattr(nn, stored.loss)(),
            }
            if "defences" not in kwargs:
                found["defences"] = [restored_defence(defence, defence_classes) for defence in stored.defences]
        classifier = cls(loaded.module, **{**found, **kwargs})
        classifier._describe_like(loaded)
        if loaded.nb_classes == 1 and loaded.class_names and len(loaded.class_names) == 1:
            classifier.class_names = [f"not {loaded.class_names[0]}", *loaded.class_names]
        return classifier

    @property
    def precision(self) -> str:
        return self.model.precision

    @property
    def dtype(self) -> torch.dtype:
        return current_dtype(self.precision)

    @property
    def layer_names(self) -> list[str]:
        return list(uncompiled(self.model.plain)._modules.keys())  # TorchScript's table is no dict.

    @property
    def defences(self) -> list[Defence]:
        """Every defence, in the order in which an image meets them."""
        return [*as_given(self.preprocessing_defences), *self.model.defences, *(self.postprocessing_defences or [])]

    @property
    def has_attention(self) -> bool:
        """Also true for a transformer of no known family, so that rollout refuses it and does not skip it."""
        with seeded(0, "try out"):
            return has_attention(self.model.plain, lambda: self.logits(any_images(self, 1)))

    def with_defences(self, defences: Defence | Sequence[Defence] | None, **changes: Any) -> "VisionClassifier":
        """The same weights with other defences. Stock ART processors given through ART's own arguments stay."""

        def kept(steps: list[Any] | None) -> list[Any]:
            others = [step for step in as_given(steps) if step not in self.added_processors]
            return [step for step in others if not isinstance(step, InputDefence | AAA)]

        settings = {
            **self.get_params(),
            "model": self.model.plain,
            "preprocessing_defences": kept(self.preprocessing_defences),
            "postprocessing_defences": kept(self.postprocessing_defences),
            "seed": self.seed,
            "precision": self.precision,
            "device": self.device,
            "compile": False if self.model.compile_options is None else self.model.compile_options,
            "cuda_graphs": self.model.cuda_graphs,
        }
        classifier = VisionClassifier(**{**settings, **changes}, defences=defences)
        classifier._describe_like(self, "reject_class", "quantised")
        return classifier

    def logits_and_rollout(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`logits(x)`, and the attention rollout of the same pass in 0…1, with one channel."""
        axis = 1 if self.channels_first else 3
        moves_pixels = any(getattr(step, "moves_pixels", False) for step in self.preprocessing_operations)
        with differentiating() if moves_pixels else nullcontext():
            tracked = x if x.requires_grad or not moves_pixels else ordinary(x).detach().requires_grad_()
            prepared = self._prepared(tracked)
        logits, rollout = self.model.with_rollout(prepared, tuple(x.movedim(axis, 1).shape[2:]))
        rollout = rollout.movedim(1, axis)
        if moves_pixels:
            # Carry the map back to the pixels that it came from.
            weighted, total = (
                torch.autograd.grad(prepared, tracked, weights.expand_as(prepared), retain_graph=True)[0]
                for weights in (rollout, torch.ones_like(rollout))
            )
            rollout = (weighted / total.clamp_min(1e-12)).mean(axis, keepdim=True)
        return logits, rollout

    @torch.no_grad()
    def attention_rollout(self, x: np.ndarray, batch_size: int = 32) -> np.ndarray:
        """How much each pixel reaches the model's head: (N, H, W), where the strongest patch is 1."""
        axis = 1 if self.channels_first else 3
        batches = in_batches(x, batch_size, self.device)
        with explaining_shape(self, x.shape):
            maps = [self.logits_and_rollout(batch)[1].squeeze(axis).cpu() for batch in batches]
        return torch.cat(maps).numpy() if maps else x.sum(axis, dtype=np.float32)

    def get_activations(self, x: Any, layer: Any = None, batch_size: int = 128, framework: bool = False) -> Any:
        """As ART's, in float32. `layer` may also be a dotted path, such as `"blocks.3"`."""
        if not isinstance(layer, int | str):
            raise TypeError("`layer` must be a layer's name or its index in `layer_names`.")
        name = self.layer_names[layer] if isinstance(layer, int) else layer
        paths = [path for path, _ in uncompiled(self.model.plain).named_modules()]
        if name not in paths:
            raise UserError(f"The model has no layer {name!r}; see `layer_names`.{suggestion(name, paths)}")
        if framework:
            return self.model.activations(self._prepared(to_tensor(x, self.device)), name)
        batches = in_batches(x, batch_size, self.device)
        with explaining_shape(self, x.shape), torch.no_grad():
            parts = [self.model.activations(self._prepared(batch), name).cpu() for batch in batches]
        return torch.cat(parts).numpy()

    def fit(self, x: np.ndarray, y: np.ndarray, *args: Any, **kwargs: Any) -> None:
        """As ART's, with the loss as it was given. Frozen normalisation layers keep their statistics."""
        # A loss of the user's own may take several labels.
        if np.ndim(y) == 2 and self._reduce_labels:
            check_one_label_each(np.asarray(y))
        with self.in_mode(True), differentiating(), fitting(self.model.plain):
            super().fit(checked_images(self, x), y, *args, **kwargs)

    def fit_generator(
        self, generator: DataGenerator, nb_epochs: int = 20, verbose: bool = False, **kwargs: Any
    ) -> None:
        step = self.preprocessing
        changes_nothing = step is None or (
            isinstance(step, Normalise) and (step.mean == 0).all() and (step.std == 1).all()
        )
        if self.preprocessing_defences or not changes_nothing or not isinstance(generator, PyTorchDataGenerator):
            # This calls `fit` on each batch. ART's own loop for torch would leave out the preprocessors.
            NeuralNetworkMixin.fit_generator(self, generator, nb_epochs=nb_epochs)
            return
        checking = self._model.register_forward_pre_hook(lambda _, inputs: check_pixels(self, inputs[0]))
        with checking, self.in_mode(True), differentiating(), fitting(self.model.plain):
            super().fit_generator(generator, nb_epochs, verbose, **kwargs)

    def reset(self) -> None:
        for module in self.model.plain.modules():
            if callable(getattr(module, "reset_parameters", None)):
                module.reset_parameters()

    def clone_for_refitting(self) -> Self:
        if self._optimizer is None:
            raise UserError("An optimizer is needed to train the model, but none is provided.")
        clone = copy.deepcopy(self)
        clone._optimizer.state.clear()
        clone.reset()
        return clone

    def _set_layer(self, train: bool, layerinfo: list[type[nn.Module]]) -> None:
        """Behind ART's `set_batchnorm`, `set_dropout` and `set_multihead_attention`."""
        self.model.follow_layers()
        super()._set_layer(train, layerinfo)

    def _check_params(self) -> None:
        super()._check_params()
        self.model.nb_classes = self.nb_classes

    def _unseeded_model(self, copies: dict[int, Any]) -> nn.Module:
        model = self.model
        if model._forward_hooks or model._forward_pre_hooks or "forward" in vars(model):
            raise UserError("A hook on `model` would be lost. Remove it, or register it on `model.plain`.")
        with lock_of(model.plain):
            plain = copy.deepcopy(uncompiled(model.plain), copies)
        unseeded = DefendedModel(plain, copy.deepcopy(model.defences), nb_classes=self.nb_classes, device=model.device)
        unseeded.pairs_single_score = model.pairs_single_score
        unseeded.single_score = copy.copy(model.single_score)
        return unseeded


def _listed(items: Any) -> list[Any]:
    return [] if items is None else list(items) if isinstance(items, list | tuple) else [items]


def _usable_device(device: torch.device | str | None, device_type: str) -> torch.device:
    if device is None:
        device = "cuda" if device_type != "cpu" and torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise UserError(f'The device {str(device)!r} cannot be used; try device="cpu". {reason}') from error
