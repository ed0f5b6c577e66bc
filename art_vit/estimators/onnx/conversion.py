"""From an ONNX file to the strongest estimator that is faithful to it."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from art_vit.checks import import_extra
from art_vit.estimators.black_box import printable
from art_vit.estimators.classifier import VisionClassifier
from art_vit.estimators.gradients import differentiating
from art_vit.estimators.onnx.classifier import BATCH_TOLERANCE, OnnxClassifier, logit_gap, probes_of, score_rows
from art_vit.estimators.onnx.older_operators import with_older_operators
from art_vit.estimators.signature import ImageInput, MeanAndStd

# Of the largest logit. Rounding stays far below it, in float32 and in float16.
_TOLERANCE = 1e-3
_HALF_TOLERANCE = 2e-2


class NoGradientsWarning(UserWarning):
    """An ONNX file can only be queried."""


class _NotFaithfulError(Exception):
    pass


def open_onnx(
    path: str | Path,
    input_shape: Sequence[int] | None = None,
    class_names: Sequence[str] | None = None,
    *,
    preprocessing: MeanAndStd | None = None,
    layout: str | None = None,
    output: str | None = None,
    device: torch.device | str | None = None,
) -> VisionClassifier | OnnxClassifier:
    """A `VisionClassifier` on `device`, where the file converts to torch and gives onnxruntime's scores.

    Otherwise an `OnnxClassifier`, with the reason in a warning and in `why_no_gradients`. The other arguments are its.
    """
    runtime = OnnxClassifier(path, input_shape, class_names, preprocessing=preprocessing, layout=layout, output=output)
    try:
        module = _faithful_module(runtime)
    except _NotFaithfulError as reason:
        runtime.why_no_gradients = str(reason)
        message = f"{path} gets no white-box attacks, and runs in onnxruntime on the CPU. {reason}"
        warnings.warn(message, NoGradientsWarning, stacklevel=2)
        return runtime
    classifier = VisionClassifier(
        module,
        input_shape=runtime.input_shape,
        nb_classes=runtime.nb_classes,
        preprocessing=(runtime._input.mean.ravel(), runtime._input.std.ravel()),
        device=device,
    )
    classifier._describe_like(runtime, "reject_class", "quantised")
    return classifier


class ConvertedGraph(nn.Module):
    """A converted graph behind the usual interface: any batch of (N, C, H, W) in, scores out."""

    _single_images = False

    def __init__(self, graph: nn.Module, image_input: ImageInput, is_sigmoid: bool, single_images: bool) -> None:
        super().__init__()
        self.graph = graph
        self.batch = image_input.batch
        self._input = image_input
        self._is_sigmoid = is_sigmoid
        self._single_images = single_images

    def forward(self, x: Tensor) -> Tensor:
        if self._input.spec.dtype == np.uint8:
            levels = x * 255
            # The values are rounded, and the gradient passes as if they were not.
            x = levels.detach().clamp(0, 255).round() + (levels - levels.detach())
        else:
            x = x.to(getattr(torch, self._input.spec.dtype.name))
        step = 1 if self._single_images else self.batch or len(x)
        return torch.cat([self._run(part) for part in x.split(step)])

    def _run(self, x: Tensor) -> Tensor:
        return score_rows(self.graph(self._input.arranged(x)), self.batch or len(x), self._is_sigmoid)[: len(x)]


def _faithful_module(runtime: OnnxClassifier) -> ConvertedGraph:
    if runtime.random_operators:
        raise _NotFaithfulError(
            f"It draws random numbers ({', '.join(runtime.random_operators)}), so a torch copy cannot be checked "
            "against it, and might lack the noise."
        )
    probes = probes_of(runtime.input_shape)
    image_input = runtime._input
    feed = {image_input.spec.name: image_input.tensor(probes[-1:].numpy())}
    if image_input.spec.dtype == np.float16:
        image_input = replace(image_input, spec=image_input.spec._replace(dtype=np.dtype(np.float32)))
    expected = torch.from_numpy(runtime.predict(probes.numpy()))
    normalised = (probes - torch.from_numpy(image_input.mean)) / torch.from_numpy(image_input.std)
    onnx2torch = import_extra("onnx2torch", "onnx")
    # Its slicing draws warnings from torch on which no user can act.
    warnings.filterwarnings("ignore", category=UserWarning, module=r"onnx2torch\.")
    try:
        with warnings.catch_warnings(action="ignore"), differentiating():
            older, had_float16 = with_older_operators(runtime._model_proto, runtime._output.name, feed)
            graph = onnx2torch.convert(older)
            module = ConvertedGraph(graph, image_input, runtime._is_sigmoid, runtime.needs_single_images).eval()
            images = normalised.clone().requires_grad_()
            scores = module(images)
            (gradient,) = torch.autograd.grad(scores[:, 0].sum(), images)
    except Exception as error:  # the converter and the graph that it makes may raise anything
        reason = printable(f"{type(error).__name__}: {error}".splitlines()[0])
        raise _NotFaithfulError(f"It does not convert to a torch model with gradients ({reason}).") from error
    if scores.shape != expected.shape:
        raise _NotFaithfulError(f"Its torch copy returns shape {tuple(scores.shape)}, not {tuple(expected.shape)}.")
    gap = logit_gap(scores.detach(), expected)
    if not gap <= (_HALF_TOLERANCE if had_float16 else _TOLERANCE):
        raise _NotFaithfulError(f"The logits of its torch copy differ from onnxruntime's by {gap:.2%} of the largest.")
    if not gradient.isfinite().all():
        raise _NotFaithfulError("Its torch copy has gradients that are not finite.")
    if had_float16 and runtime.needs_single_images:
        # The batch may only have swayed the rounding in float16, which the copy does not have.
        batched = ConvertedGraph(graph, image_input, runtime._is_sigmoid, single_images=False).eval()
        with suppress(RuntimeError), torch.no_grad():
            if logit_gap(batched(normalised), scores.detach()) <= BATCH_TOLERANCE:
                return batched
    return module
