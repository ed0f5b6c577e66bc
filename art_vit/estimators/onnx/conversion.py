"""From an ONNX file to the strongest estimator that is faithful to it."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from art_vit.checks import import_extra
from art_vit.estimators.classifier import VisionClassifier
from art_vit.estimators.gradients import differentiating
from art_vit.estimators.onnx.classifier import OnnxClassifier, score_rows
from art_vit.estimators.onnx.older_operators import with_older_operators
from art_vit.estimators.scores import AsLogits
from art_vit.estimators.signature import ImageInput, MeanAndStd

# Of the largest logit. Rounding in float32 stays far below it.
_TOLERANCE = 1e-3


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
    for name in "class_names", "quantised", "reject_class", "crop_pct", "interpolation":
        setattr(classifier, name, getattr(runtime, name))
    return classifier


class ConvertedGraph(nn.Module):
    """A converted graph behind the usual interface: any batch of (N, C, H, W) in, scores out."""

    def __init__(self, graph: nn.Module, image_input: ImageInput, is_sigmoid: bool) -> None:
        super().__init__()
        self.graph = graph
        self.batch = image_input.batch
        self._input = image_input
        self._is_sigmoid = is_sigmoid

    def forward(self, x: Tensor) -> Tensor:
        if self._input.spec.dtype == np.uint8:
            levels = x * 255
            # The values are rounded, and the gradient passes as if they were not.
            x = levels.detach().clamp(0, 255).round() + (levels - levels.detach())
        else:
            x = x.to(getattr(torch, self._input.spec.dtype.name))
        x = x.movedim(1, 3) if self._input.channels_last else x
        return torch.cat([self._run(part) for part in x.split(self.batch or len(x))])

    def _run(self, x: Tensor) -> Tensor:
        count = self.batch or len(x)
        filled = x if count == len(x) else x[torch.arange(count, device=x.device) % len(x)]
        output = self.graph(filled.contiguous() if len(self._input.spec.shape) == 4 else filled[0])
        return score_rows(output, count, self._is_sigmoid)[: len(x)]


def _faithful_module(runtime: OnnxClassifier) -> ConvertedGraph:
    if runtime.random_operators:
        raise _NotFaithfulError(
            f"It draws random numbers ({', '.join(runtime.random_operators)}), so a torch copy cannot be checked "
            "against it, and might lack the noise."
        )
    probes = _probes(runtime.input_shape)
    expected = torch.from_numpy(runtime.predict(probes.numpy()))
    normalised = (probes - torch.from_numpy(runtime._input.mean)) / torch.from_numpy(runtime._input.std)
    onnx2torch = import_extra("onnx2torch", "onnx")
    # Its slicing draws warnings from torch on which no user can act.
    warnings.filterwarnings("ignore", category=UserWarning, module=r"onnx2torch\.")
    try:
        with warnings.catch_warnings(action="ignore"), differentiating():
            graph = onnx2torch.convert(with_older_operators(runtime._model_proto, runtime._output.name))
            module = ConvertedGraph(graph, runtime._input, runtime._is_sigmoid).eval()
            images = normalised.clone().requires_grad_()
            scores = module(images)
            (gradient,) = torch.autograd.grad(scores[:, 0].sum(), images)
    except Exception as error:  # the converter and the graph that it makes may raise anything
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        raise _NotFaithfulError(f"It does not convert to a torch model with gradients ({reason}).") from error
    _compare(scores.detach(), expected)
    if not gradient.isfinite().all():
        raise _NotFaithfulError("Its torch copy has gradients that are not finite.")
    return module


def _compare(scores: Tensor, expected: Tensor) -> None:
    if scores.shape != expected.shape:
        raise _NotFaithfulError(f"Its torch copy returns shape {tuple(scores.shape)}, not {tuple(expected.shape)}.")
    # Probabilities near 0 would agree whatever the logits were. Those far below 1 are lost in rounding.
    as_logits = AsLogits()
    wanted = as_logits(expected)
    found = as_logits(scores)
    if wanted is not expected:
        wanted = wanted.clamp_min(-9)
        found = found.clamp_min(-9)
    gap = float((found - wanted).abs().max())
    if not gap <= _TOLERANCE * float(wanted.abs().max()):
        raise _NotFaithfulError(f"The logits of its torch copy differ from onnxruntime's by up to {gap:.3g}.")


def _probes(shape: tuple[int, ...]) -> Tensor:
    """Five 8-bit images, from flat colour to white noise."""
    channels, height, width = shape
    generator = torch.Generator().manual_seed(0)
    sides = (1, 2, 4, 16, max(height, width))
    tiles = [torch.randint(256, (1, channels, side, side), generator=generator) / 255 for side in sides]
    return torch.cat([F.interpolate(tile, (height, width)) for tile in tiles])
