"""Ways to ask for the answers to 8-bit images (N, H, W, C). Each `ask` is one call, and its retries."""

import io
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from art_vit.estimators.remote.answers import decoded
from art_vit.estimators.remote.caller import Caller
from art_vit.estimators.remote.connection import Connection
from art_vit.estimators.remote.errors import BadAnswerError, TransientError
from art_vit.plurals import counted

Read = Callable[[object], np.ndarray]  # from the answer for one image to its row of scores


class Endpoint(ABC):
    """A way to ask.

    :ivar gives_labels: Whether an answer may name a label, and need not be a row of scores.
    :ivar nb_scores: The length of that row, where the endpoint declares it.
    """

    images_per_call: int = 1
    gives_labels: bool = True
    nb_scores: int | None = None

    @property
    def settings(self) -> object:
        """What decides how images are sent and answers are read."""
        return type(self).__name__

    @abstractmethod
    def ask(self, pixels: np.ndarray, read: Read, stop: threading.Event) -> list[np.ndarray]:
        """One row of scores for each image."""


def as_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def as_png(pixels: np.ndarray) -> bytes:
    file = io.BytesIO()
    as_image(pixels).save(file, "PNG", compress_level=1)
    return file.getvalue()


class ImagePost(Endpoint):
    """One PNG as the body of a POST."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def ask(self, pixels: np.ndarray, read: Read, stop: threading.Event) -> list[np.ndarray]:
        path = self._connection.address.parts.path
        headers = {"Content-Type": "image/png"}
        return self._connection.request(path, lambda body: [read(decoded(body))], as_png(pixels[0]), headers, stop)


class Function(Endpoint):
    """A function of one PIL image or, given `max_batch`, of an array of up to that many images."""

    def __init__(self, function: Callable[[Any], Any], caller: Caller, max_batch: int | None) -> None:
        self.images_per_call = max_batch or 1
        self._function = function
        self._caller = caller
        self._takes_batches = max_batch is not None

    def ask(self, pixels: np.ndarray, read: Read, stop: threading.Event) -> list[np.ndarray]:
        return self._caller.call(lambda: [read(answer) for answer in self._answers(pixels)], stop)

    def _answers(self, pixels: np.ndarray) -> Sequence[object]:
        try:
            result = self._function(pixels.copy() if self._takes_batches else as_image(pixels[0]))
        except (ConnectionError, TimeoutError) as error:
            # Its text may quote a secret that we do not know.
            raise TransientError(f"The function raised {type(error).__name__}.") from None
        if not self._takes_batches:
            return [result]
        result = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(result, list | tuple) or len(result) != len(pixels):
            raise BadAnswerError(
                f"The function must return a list or an array of {counted(len(pixels), 'answer')}, one for each image."
            )
        return result
