"""The REST form of the Open Inference Protocol (version 2), which KServe, Triton and MLServer speak."""

import base64
import json
import re
import threading
from collections.abc import Sequence
from functools import partial

import numpy as np
from pydantic import BaseModel, ValidationError

from art_vit.errors import UserError
from art_vit.estimators.remote.answers import Answer, read_answer
from art_vit.estimators.remote.connection import MOST_ANSWER_BYTES, Connection
from art_vit.estimators.remote.errors import BadAnswerError
from art_vit.estimators.remote.protocols import as_png
from art_vit.estimators.signature import (
    ImageInput,
    MeanAndStd,
    TensorSpec,
    checked_input_shape,
    chosen_output,
    only_input,
)
from art_vit.plurals import counted

MODEL_PATH = re.compile(r"/v2/models/[^/]+(/versions/[^/]+)?(/infer)?/?$")
_USUAL_BATCH = 16
_BYTES_OF_A_SCORE = 32
_DTYPES = {
    "BOOL": np.dtype(bool),
    "BYTES": np.dtype(object),
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"{kind}{bits}": np.dtype(f"{kind.lower()}{bits}") for kind in ("INT", "UINT") for bits in (8, 16, 32, 64)},
}


class _Tensor(BaseModel):
    name: str
    datatype: str
    shape: list[int]
    data: list[object] = []

    @property
    def spec(self) -> TensorSpec:
        if self.datatype not in _DTYPES:
            raise BadAnswerError(f"The tensor {self.name!r} has the unknown datatype {self.datatype!r}.")
        return TensorSpec(self.name, _DTYPES[self.datatype], tuple(size if size > 0 else None for size in self.shape))


class _Message(BaseModel):
    """A model's metadata, or its answer."""

    inputs: list[_Tensor] = []
    outputs: list[_Tensor]


def _read_message(content: bytes) -> _Message:
    try:
        return _Message.model_validate_json(content)
    except ValidationError:
        raise BadAnswerError("The answer lists no tensors as the Open Inference Protocol does.") from None


class OpenInference:
    """Asks for the model's metadata when it is made. An input of type BYTES gets PNG files in base64.

    :ivar nb_scores: The length of the output, where that is a declared number of scores.
    """

    def __init__(
        self,
        connection: Connection,
        *,
        input_shape: Sequence[int] | None,
        layout: str | None,
        preprocessing: MeanAndStd | None,
        output: str | None,
        max_batch: int | None,
    ) -> None:
        self._connection = connection
        metadata = connection.request(self._path, _read_message)
        self._input = only_input([tensor.spec for tensor in metadata.inputs])
        self._datatype = metadata.inputs[0].datatype
        self._output = chosen_output([tensor.spec for tensor in metadata.outputs], output)
        self._image_input: ImageInput | None = None
        if self._datatype != "BYTES":
            self._image_input = ImageInput.read(self._input, input_shape, layout, preprocessing)
            self.image_shape = self._image_input.image_shape
            self._fixed_batch = self._image_input.batch
        elif layout is None and preprocessing is None:
            self.image_shape = checked_input_shape(input_shape)
            self._fixed_batch = (*self._input.shape, 1)[0]
        else:
            raise UserError("The model takes image files, so `layout` and `preprocessing` do not apply.")
        if self._fixed_batch and max_batch not in (None, self._fixed_batch):
            raise UserError(f"The model takes batches of exactly {self._fixed_batch}. Leave out `max_batch`.")
        self.images_per_call = self._fixed_batch or max_batch or _USUAL_BATCH
        # Wide integers are class indices, best first. Narrow ones are the scores of a quantised model.
        dtype = self._output.dtype
        self.gives_labels = dtype.kind == "O" or (dtype.kind in "iu" and dtype.itemsize >= 4)
        sizes = [size for size in self._output.shape[1:] or self._output.shape if size != 1]
        self.nb_scores = sizes[0] if len(sizes) == 1 and not self.gives_labels else None

    @property
    def settings(self) -> object:
        return self._input, self._image_input, self._output

    @property
    def _path(self) -> str:
        return self._connection.address.parts.path.rstrip("/").removesuffix("/infer")

    def ask(self, pixels: np.ndarray, stop: threading.Event) -> list[Answer]:
        count = self._fixed_batch or len(pixels)
        if self._image_input is None:
            files = [base64.b64encode(as_png(pixels[index % len(pixels)])).decode() for index in range(count)]
            tensor = np.array(files, object).reshape(count, *[1] * len(self._input.shape[1:]))
        else:
            tensor = self._image_input.tensor(np.moveaxis(pixels, 3, 1) / np.float32(255))
        described = {"name": self._input.name, "datatype": self._datatype, "shape": tensor.shape}
        message = {"inputs": [{**described, "data": tensor.ravel().tolist()}], "outputs": [{"name": self._output.name}]}
        answers = self._connection.request(
            f"{self._path}/infer",
            partial(self._read_answers, count),
            json.dumps(message, separators=(",", ":")).encode(),
            stop=stop,
            most_bytes=MOST_ANSWER_BYTES + _BYTES_OF_A_SCORE * count * (self.nb_scores or 0),
        )
        return answers[: len(pixels)]

    def _read_answers(self, count: int, content: bytes) -> list[Answer]:
        found = [tensor for tensor in _read_message(content).outputs if tensor.name == self._output.name]
        values = np.array(found[0].data if found else [], object)
        if not values.size or values.size % count or (count > 1 and found[0].shape[:1] != [count]):
            raise BadAnswerError(
                f"The answer has no output {self._output.name!r} with a row for each of {counted(count, 'image')}."
            )
        rows = values.reshape(count, -1)
        return [read_answer(row[0] if self.gives_labels else row) for row in rows]
