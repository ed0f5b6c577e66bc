"""`OnnxClassifier`: an ONNX file, run by onnxruntime."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from art_vit.checks import import_extra
from art_vit.errors import UserError
from art_vit.estimators.black_box import QueryOnlyClassifier
from art_vit.estimators.onnx.description import Description
from art_vit.estimators.onnx.graph import last_operator, load_model, random_nodes, reseed, tensor_specs
from art_vit.estimators.scores import check_scores
from art_vit.estimators.signature import ImageInput, MeanAndStd, chosen_output, only_input
from art_vit.models import ModelLoadError

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_ERRORS_ONLY = 3


def score_rows(output: torch.Tensor, count: int, is_sigmoid: bool) -> torch.Tensor:
    """A model's output as (count, classes). A single score stands for the second of two classes."""
    scores = output.float().reshape(count, -1)
    if scores.shape[1] > 1:
        return scores
    return torch.cat([1 - scores if is_sigmoid else torch.zeros_like(scores), scores], dim=1)


class OnnxClassifier(QueryOnlyClassifier):
    """Takes images (N, C, H, W) in 0…1, whatever the file's layout and type, and runs on the CPU.

    A file from `export_model` brings its own pixel range, layout and classes.

    :param input_shape: (C, H, W), where the file leaves a size free.
    :param preprocessing: The (mean, std) to apply to pixels in 0…1, where the file does not do so itself.
    :param layout: `"NCHW"` or `"NHWC"`, where the input's shape leaves it open.
    :param output: The name of the output with the scores, where there are several.

    :ivar quantised: Whether the file takes 8-bit pixels.
    :ivar random_operators: The kinds of random operator in the graph.
    :ivar why_no_gradients: Why `open_onnx` could not convert the file to torch.
    """

    why_no_gradients: str | None = None
    reject_class: int | None = None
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
        self._model_proto = model = load_model(self.path)
        if described := Description.read(model, self.path):
            preprocessing = described.preprocessing(preprocessing)
            layout = layout or described.layout
            class_names = described.class_names if class_names is None else class_names
            self.crop_pct = described.crop_pct
            self.interpolation = described.interpolation
            # The export has checked that each image of a batch gets its own draws.
            self.reject_class = described.reject_class
            self._draws_per_image = True
        weights = {tensor.name for tensor in model.graph.initializer}
        inputs = tensor_specs([value for value in model.graph.input if value.name not in weights])
        self._input = ImageInput.read(only_input(inputs), input_shape, layout, preprocessing)
        self._output = chosen_output(tensor_specs(model.graph.output), output)
        if self._output.dtype.kind != "f" and self._output.dtype.itemsize > 2:
            raise ModelLoadError(
                f"The output {self._output.name!r} of {path} holds labels. Export the model so that it returns its "
                "scores."
            )
        self._is_sigmoid = last_operator(model, self._output.name) == "Sigmoid"
        self.quantised = self._input.spec.dtype == np.uint8
        self.random_operators = sorted({node.op_type for node in random_nodes(model)})
        try:
            self._session = self._new_session()
            first = self._run(np.full((1, *self._input.image_shape), 0.5, np.float32))
        except (ImportError, ModelLoadError):
            raise
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise ModelLoadError(f"onnxruntime cannot run {path}: {error}") from error
        super().__init__(self._input.image_shape, first.shape[1])
        if self.reject_class not in (None, self.nb_classes - 1):
            raise ModelLoadError(f"The metadata of {path} is damaged: `reject_class` must be its last score.")
        count = self.reject_class or self.nb_classes
        if class_names is not None and len(class_names) != count:
            raise UserError(f"There are {len(class_names)} `class_names`, but {path} has {count} classes.")
        self.class_names = None if class_names is None else list(class_names)

    @property
    def is_deterministic(self) -> bool:
        return not (self.random_operators or self.preprocessing_defences or self.postprocessing_defences)

    def _scores(self, x: np.ndarray, batch_size: int) -> np.ndarray:
        # A graph may draw once for a whole batch, and the verdicts on different images must not share a draw.
        step = 1 if self.random_operators and not self._draws_per_image else self._input.batch or batch_size
        return check_scores(torch.cat([self._run(x[at : at + step]) for at in range(0, len(x), step)])).numpy()

    def _run(self, x: np.ndarray) -> torch.Tensor:
        (output,) = self._session.run([self._output.name], {self._input.spec.name: self._input.tensor(x)})
        count = self._input.batch or len(x)
        per_image = output.shape[1:] if output.shape[:1] == (count,) else output.shape if count == 1 else None
        if per_image is None or sum(size > 1 for size in per_image) > 1:
            raise ModelLoadError(
                f"{self.path} returns shape {output.shape} for a batch of {count}, not one score for each class."
            )
        return score_rows(torch.tensor(output), count, self._is_sigmoid)[: len(x)]

    def _new_session(self) -> "InferenceSession":
        # onnxruntime reports its use to its makers, unless this is set before it starts.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        onnxruntime = import_extra("onnxruntime", "onnx")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = _ERRORS_ONLY
        reseed(self._model_proto)
        return onnxruntime.InferenceSession(self._model_proto.SerializeToString(), options, ["CPUExecutionProvider"])

    def __repr__(self) -> str:
        return f"OnnxClassifier({str(self.path)!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_session": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._session = self._new_session()
