"""`export_model`: writing a classifier as ONNX or through `torch.export`, and checking the file."""

import importlib.util
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike

from art_vit.checks import import_extra
from art_vit.errors import UserError
from art_vit.estimators.base import Classifier
from art_vit.estimators.inputs import checked_images, class_indices, real_classes
from art_vit.estimators.onnx.description import Description
from art_vit.estimators.serving.checking import ExportCheck, ExportError, check_file
from art_vit.estimators.serving.module import served_model
from art_vit.estimators.serving.tracing import write_graph
from art_vit.estimators.trial import any_images
from art_vit.estimators.views import as_tensor_classifier
from art_vit.models.stored import KEY
from art_vit.randomness import seeded


def check_target(path: Path) -> None:
    """Refuse, before any work, a file that could not be written."""
    if path.suffix not in (".onnx", ".pt2") or path.is_dir():
        raise ExportError(f"{path} must be a file that ends in .onnx for ONNX, or in .pt2 for torch.export.")
    # Looked for and not imported: onnxruntime reports its use unless it is told otherwise first.
    for package in ("onnx", "onnxscript", "onnxruntime") if path.suffix == ".onnx" else ():
        if importlib.util.find_spec(package) is None:
            import_extra(package, "onnx")


@torch.inference_mode(False)
def export_model(
    classifier: Classifier, path: str | Path, x: ArrayLike | None = None, y: ArrayLike | None = None
) -> ExportCheck:
    """Write `to_module()` in float32 with a free batch size. The file appears only once it has passed its check.

    :param path: It ends in `.onnx`, or in `.pt2` for `torch.export`.
    :param x: Images for the check. By default it uses a few images of noise.
    :param y: Their labels, to compare clean accuracy too.
    """
    path = Path(path).expanduser()
    model = as_tensor_classifier(classifier)
    check_target(path)
    if (x is None and y is not None) or (x is not None and not np.size(x)):
        raise UserError("The check needs at least one image in `x`, or neither `x` nor `y`.")
    images = None if x is None else checked_images(model, x)
    if images is not None and images.shape[1:] != tuple(model.input_shape):
        raise UserError(f"The file takes only images of shape {model.input_shape}, not {images.shape[1:]}.")
    labels = None if images is None or y is None else class_indices(y, real_classes(model), len(images))
    path.parent.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    with tempfile.TemporaryDirectory(prefix=".exporting-", dir=path.parent) as folder, seeded(None):
        draft = Path(folder, f"model{path.suffix}")
        module = served_model(model).to("cpu", torch.float32)
        write_graph(module, any_images(model, 2).cpu(), draft, {KEY: Description.of(model).model_dump_json()})
        check = check_file(draft.absolute(), model, images, labels)
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    return check
