"""`OnnxClassifier`: an ONNX file, run by onnxruntime."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from art_vit.errors import UserError
from art_vit.estimators.black_box import QueryOnlyClassifier, printable
from art_vit.estimators.onnx.description import read_stated
from art_vit.estimators.onnx.graph import (
    all_nodes,
    load_model,
    new_session,
    pop_attribute,
    random_nodes,
    reseed,
    tensor_specs,
)
from art_vit.estimators.onnx.outputs import ends_squashed, score_output, unwrap_outputs
from art_vit.estimators.repeatability import probe_images
from art_vit.estimators.scores import AsLogits, check_scores, relative_gap
from art_vit.estimators.signature import ImageInput, MeanAndStd, TensorOptions, TensorSpec, only_input
from art_vit.models import ModelLoadError
from art_vit.spelling import are_reordered

if TYPE_CHECKING:
    from onnx import ModelProto

_NB_PROBES = 5
BATCH_TOLERANCE = 1e-5  # of the largest logit: more than this is no rounding
_LOWEST_LOG_PROBABILITY = -9
_PROBABILITY_SLACK = 0.01  # 8-bit levels may reach a little past 0…1


def probes_of(shape: tuple[int, ...]) -> torch.Tensor:
    """A few fixed 8-bit images."""
    return probe_images(shape, torch.zeros(()), torch.full((), 255.0), _NB_PROBES).round() / 255


def logit_gap(scores: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest difference between the logits of two runs, as a share of the largest logit."""
    # Probabilities near 0 would agree whatever the logits were. Those far below 1 are lost in rounding.
    as_logits = AsLogits()
    wanted = as_logits(expected)
    found = as_logits(scores)
    if wanted is not expected:
        wanted = wanted.clamp_min(_LOWEST_LOG_PROBABILITY)
        found = found.clamp_min(_LOWEST_LOG_PROBABILITY)
    return relative_gap(wanted, found)


def score_rows(output: torch.Tensor, count: int, is_sigmoid: bool) -> torch.Tensor:
    """A model's output as (count, classes). A single score stands for the second of two classes."""
    scores = output.float().reshape(count, -1)
    if scores.shape[1] > 1:
        return scores
    return torch.cat([1 - scores if is_sigmoid else torch.zeros_like(scores), scores], dim=1)


class OnnxClassifier(QueryOnlyClassifier):
    """Takes images (N, C, H, W) in 0…1, whatever the file's layout and type, and runs on the CPU.

    It follows what the file's metadata, or transformers' settings beside it, state of its pixels and classes.

    :param input_shape: (C, H, W), where the file leaves a size free.
    :param preprocessing: The (mean, std) to apply to RGB pixels in 0…1, where the file does not do so itself.
    :param layout: `"NCHW"` or `"NHWC"`, where the input's shape leaves it open.
    :param output: The name of the output with the scores, where there are several.

    :ivar quantised: Whether the file takes 8-bit pixels.
    :ivar random_operators: The kinds of random operator in the graph.
    :ivar why_no_gradients: Why `open_onnx` could not convert the file to torch.
    """

    why_no_gradients: str | None = None
    _draws_per_image = False

    def __init__(
        self,
        path: str | Path,
        input_shape: Sequence[int] | None = None,
        class_names: Sequence[str] | None = None,
        *,
        preprocessing: MeanAndStd | None = None,
        layout: str | None = None,
        output: str | None = None,
    ) -> None:
        self.path = Path(path)
        model = load_model(self.path)
        weights = {tensor.name for tensor in model.graph.initializer}
        spec = only_input(tensor_specs([value for value in model.graph.input if value.name not in weights]))
        stated = read_stated(model, self.path, spec, preprocessing)
        for name, value in stated.attributes.items():
            setattr(self, name, value)
        self._draws_per_image = stated.is_our_export
        if input_shape is None and None in spec.shape[-3:]:
            input_shape = stated.input_shape
        options = TensorOptions(layout or stated.layout, stated.preprocessing, output)
        image_input = replace(ImageInput.read(spec, input_shape, options), is_bgr=stated.is_bgr)

        mapped_names = unwrap_outputs(model)
        scores = score_output(model, output, len(class_names or stated.class_names or []) or None)
        if scores.holds_labels:
            raise ModelLoadError(
                f"The output {scores.name!r} of {path} holds labels. Export the model so that it returns its scores."
            )
        try:
            self._build(model, image_input, scores)
            alone = self._run_in_steps(probes_of(image_input.image_shape).numpy(), 1)
        except (ImportError, ModelLoadError):
            raise
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise ModelLoadError(f"onnxruntime cannot run {path}: {printable(str(error))}") from error
        super().__init__(self._input.image_shape, alone.shape[1])
        if self.reject_class not in (None, self.nb_classes - 1):
            raise ModelLoadError(f"The metadata of {path} is damaged: `reject_class` must be its last score.")
        self.class_names = self._checked_names(class_names, mapped_names.get(self._output.name, stated.class_names))

    def _build(self, model: "ModelProto", image_input: ImageInput, output: TensorSpec) -> None:
        self._model_proto = model
        self._input = image_input
        self._output = output
        self.quantised = image_input.spec.dtype == np.uint8
        self.random_operators = sorted({node.op_type for node in random_nodes(model)})
        self._is_sigmoid = ends_squashed(model, output.name)
        reseed(model)
        self._session = new_session(model)

    def _pop_arguments(self, attributes: dict[str, Any]) -> dict[str, Any]:
        for name in "quantised", "random_operators", "_is_sigmoid", "_session":
            del attributes[name]
        names = {"model": "_model_proto", "image_input": "_input", "output": "_output"}
        return {argument: attributes.pop(name) for argument, name in names.items()}

    def _checked_names(self, given: Sequence[str] | None, stated: list[str] | None) -> list[str] | None:
        count = self.reject_class or self.nb_classes
        stated = [printable(name) for name in stated] if stated and len(stated) == count else None
        if given is None:
            return stated
        if len(given) != count:
            raise UserError(f"There are {len(given)} `class_names`, but {self.path} has {count} classes.")
        if stated and are_reordered(given, stated):
            raise UserError(f"{self.path} lists these classes in another order. Leave out --classes or `class_names`.")
        return list(given)

    @cached_property
    def needs_single_images(self) -> bool:
        """Whether an image's scores depend on the others in its batch. Each image is then run alone."""
        if any(node.op_type.startswith("DynamicQuantize") for node in all_nodes(self._model_proto)):
            return True
        if self.random_operators:
            # A graph may draw once for a whole batch, and the verdicts on different images must not share a draw.
            return not self._draws_per_image
        if self._input.batch == 1:
            return False
        probes = probes_of(self.input_shape).numpy()
        try:
            together = self._run_in_steps(probes, self._input.batch or len(probes))
        except Exception:  # An export may declare a free batch size, and still hold its example's size inside.
            return True
        return not logit_gap(together, self._run_in_steps(probes, 1)) <= BATCH_TOLERANCE

    @property
    def identity(self) -> str:
        """A digest of the graph, its weights and the options that decide its answers."""
        for node in random_nodes(self._model_proto):
            pop_attribute(node, "seed")  # Each session sets its own.
        options = repr((self._input, self._output, self.class_names))
        return hashlib.sha256(self._model_proto.SerializeToString(deterministic=True) + options.encode()).hexdigest()

    @property
    def is_deterministic(self) -> bool:
        return not (self.random_operators or self.preprocessing_defences or self.postprocessing_defences)

    def _scores(self, x: np.ndarray, batch_size: int) -> np.ndarray:
        step = 1 if self.needs_single_images else self._input.batch or batch_size
        return check_scores(self._run_in_steps(x, step)).numpy()

    def _run_in_steps(self, x: np.ndarray, step: int) -> torch.Tensor:
        return torch.cat([self._run(x[start : start + step]) for start in range(0, len(x), step)])

    def _run(self, x: np.ndarray) -> torch.Tensor:
        (output,) = self._session.run([self._output.name], {self._input.spec.name: self._input.tensor(x)})
        count = self._input.batch or len(x)
        per_image = output.shape[1:] if output.shape[:1] == (count,) else output.shape if count == 1 else None
        if per_image is None or sum(size > 1 for size in per_image) > 1:
            raise ModelLoadError(
                f"{self.path} returns shape {output.shape} for a batch of {count}, not one score for each class."
            )
        if output.size == count and self._is_sigmoid and (abs(output - 0.5) > 0.5 + _PROBABILITY_SLACK).any():
            raise ModelLoadError(
                f"The single score of {self.path} comes from a sigmoid or the like, but is not between 0 and 1. Export "
                "the model so that it returns a logit or a probability."
            )
        return score_rows(torch.tensor(output), count, self._is_sigmoid)[: len(x)]

    def __repr__(self) -> str:
        return f"OnnxClassifier({str(self.path)!r})"
