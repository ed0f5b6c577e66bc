"""Ways to ask for the answers to 8-bit images (N, H, W, C). Each `ask` is one call, and its retries."""

import io
import threading
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from PIL import Image

from art_vit.estimators.remote.answers import Answer, read_answer, read_body
from art_vit.estimators.remote.caller import Caller
from art_vit.estimators.remote.connection import Connection
from art_vit.estimators.remote.errors import BadAnswerError, TransientError
from art_vit.plurals import counted


class Endpoint(Protocol):
    images_per_call: int

    @property
    def settings(self) -> object:
        """What decides how images are sent and answers are read."""

    def ask(self, pixels: np.ndarray, stop: threading.Event) -> list[Answer]: ...


def as_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def as_png(pixels: np.ndarray) -> bytes:
    file = io.BytesIO()
    as_image(pixels).save(file, "PNG", compress_level=1)
    return file.getvalue()


class ImagePost:
    """One PNG as the body of a POST."""

    images_per_call = 1
    settings = "image"

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def ask(self, pixels: np.ndarray, stop: threading.Event) -> list[Answer]:
        path = self._connection.address.parts.path
        return [self._connection.request(path, read_body, as_png(pixels[0]), "image/png", stop)]


class Function:
    """A function of one PIL image or, given `max_batch`, of an array of up to that many images."""

    settings = "function"

    def __init__(self, function: Callable[[Any], Any], caller: Caller, max_batch: int | None) -> None:
        self.images_per_call = max_batch or 1
        self._function = function
        self._caller = caller
        self._takes_batches = max_batch is not None

    def ask(self, pixels: np.ndarray, stop: threading.Event) -> list[Answer]:
        result = self._caller.call(lambda: self._call(pixels), stop)
        if not self._takes_batches:
            return [read_answer(result)]
        result = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(result, list | tuple) or len(result) != len(pixels):
            raise BadAnswerError(
                f"The function must return a list or an array of {counted(len(pixels), 'answer')}, one for each image."
            )
        return [read_answer(value) for value in result]

    def _call(self, pixels: np.ndarray) -> object:
        try:
            return self._function(pixels.copy() if self._takes_batches else as_image(pixels[0]))
        except (ConnectionError, TimeoutError) as error:
            # Its text may quote a secret that we do not know.
            raise TransientError(f"The function raised {type(error).__name__}.") from None
