"""Models that are no torch modules: endpoints and ONNX files."""

import inspect
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from art_vit.checks import suggestion
from art_vit.data import DataError, Dataset
from art_vit.errors import UserError
from art_vit.estimators import OnnxClassifier, RemoteClassifier, VisionClassifier, open_onnx
from art_vit.estimators.remote.address import Address, public_url
from art_vit.estimators.remote.open_inference import MODEL_PATH

# The options that decide how an endpoint is called, and not what it answers.
PACING = ("max_calls", "concurrency", "rate", "timeout", "retries", "max_wait", "token_env", "token_header")
_NB_MEASURED = 32
_LARGEST_SIDE = 1024
# A classifier needs two classes, and the data may have one.
_ANY_OTHER = "(any other class)"
_URL = re.compile(r"https?://|env:", re.IGNORECASE)


def is_url(source: str) -> bool:
    """Also for `env:NAME`, which stands for the URL in that variable."""
    return _URL.match(source) is not None


def is_onnx(source: str) -> bool:
    return source.lower().endswith(".onnx") and not is_url(source)


def shown(source: str) -> str:
    """A model's source without a URL's secrets."""
    has_secrets = is_url(source) and "://" in source and not set(source).isdisjoint("?#@")
    return public_url(source) if has_secrets else source


def open_endpoint(
    url: str,
    data: Dataset,
    input_shape: Sequence[int] | None = None,
    class_names: Sequence[str] | None = None,
    **options: Any,
) -> RemoteClassifier:
    """What neither the caller nor the server says of the image size and the classes comes from `data`."""
    _check_options(options, RemoteClassifier, "an endpoint")
    protocol = options.get("protocol")
    is_described = protocol == "oip" or (protocol is None and MODEL_PATH.search(Address(url, None, None).parts.path))
    if input_shape is None and not is_described:
        input_shape = _usual_shape(data)
    names = list(class_names or data.class_names or [])
    if not names and not is_described and "nb_classes" not in options:
        if data.labels is None:
            raise DataError(
                "The images have no labels, so the endpoint's classes cannot be read from them. Name the classes with "
                "--classes or `class_names`."
            )
        names = [str(index) for index in range(max(2, int(data.labels.max()) + 1))]
        options["label_map"] = {f"LABEL_{name}": name for name in names} | options.get("label_map", {})
    return RemoteClassifier(url, input_shape, [*names, *[_ANY_OTHER] * (len(names) == 1)] or None, **options)


def open_onnx_file(
    path: str, input_shape: Sequence[int] | None, class_names: Sequence[str] | None, **options: Any
) -> VisionClassifier | OnnxClassifier:
    _check_options(options, open_onnx, "an ONNX file")
    return open_onnx(Path(path).expanduser(), input_shape, class_names, **options)


def _check_options(options: dict[str, Any], opener: Callable[..., object], kind: str) -> None:
    known = [name for name, each in inspect.signature(opener).parameters.items() if each.kind is each.KEYWORD_ONLY]
    for name in options.keys() - known:
        raise UserError(f"`{name}` does not apply to {kind}.{suggestion(name, known)} It takes {', '.join(known)}.")


def _usual_shape(data: Dataset) -> tuple[int, int, int]:
    """That of the images if they agree, and otherwise a square of their usual shorter side."""
    rows = np.unique(np.linspace(0, len(data) - 1, _NB_MEASURED).astype(int))
    shapes = np.array([data.stored_shape(int(row)) for row in rows])
    sides = shapes[0, 1:] if (shapes[:, 1:] == shapes[0, 1:]).all() else [np.median(shapes[:, 1:].min(1))] * 2
    height, width = map(int, sides)
    if max(height, width) > _LARGEST_SIDE:
        raise DataError(
            f"The images have about {height} × {width} pixels, and the limit for sending them without resizing is "
            f"{_LARGEST_SIDE} pixels a side. Give the size that the model works at, as --size or `input_shape`."
        )
    return int(shapes[:, 0].max()), height, width
