"""The forms that an endpoint's answer for one image may take."""

import json
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np

from art_vit.estimators.remote.errors import BadAnswerError

_LONGEST_LABEL = 300
_FORMS = 'Expected [{"label": "cat", "score": 0.9}, …], {"cat": 0.9, …}, one score for each class, or a label.'


class Answer(NamedTuple):
    """Without `labels`, the scores are in the order of the classes. Without `scores`, there is one label."""

    labels: list[str] | None
    scores: np.ndarray | None


def read_body(content: bytes) -> Answer:
    """JSON, or a label as plain text."""
    try:
        value = json.loads(content)
    except (ValueError, RecursionError):
        value = content.decode(errors="replace").strip()
        if set(value) & set("<{[\ufffd"):
            raise BadAnswerError(f"The answer is neither JSON nor a label. {_FORMS}") from None
    return read_answer(value)


def read_answer(value: object) -> Answer:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    if _is_label(value):
        return Answer([_label(value)], None)
    if isinstance(value, Mapping) and _is_label(value.get("label")):
        value = [value]
    if isinstance(value, Mapping) and value and list(value) != ["error"]:
        return Answer([_label(label) for label in value], _scores(list(value.values())))
    if not isinstance(value, list | tuple) or not value:
        raise BadAnswerError(f"The answer holds no classification. {_FORMS}")
    if all(isinstance(item, Mapping) for item in value):
        labels = [_label(item.get("label")) for item in value]
        if all(list(item) == ["label"] for item in value):
            return Answer(labels[:1], None)
        return Answer(labels, _scores([item.get("score") for item in value]))
    if all(isinstance(item, str) for item in value):
        return Answer([_label(value[0])], None)
    return Answer(None, _scores(value))


def _is_label(value: object) -> bool:
    return isinstance(value, str | Integral) and not isinstance(value, bool)


def _label(value: object) -> str:
    text = str(value).strip() if _is_label(value) else ""
    if not 0 < len(text) <= _LONGEST_LABEL or len(text.splitlines()) > 1:
        raise BadAnswerError(f"A label must be a whole number or one short line of text. {_FORMS}")
    return text


def _scores(values: Sequence[object]) -> np.ndarray:
    most = float(np.finfo(np.float32).max)
    for value in values:
        if not isinstance(value, Real) or isinstance(value, bool):
            raise BadAnswerError(f"A score is missing, or is not a number. {_FORMS}")
        if not -most <= value <= most:  # type: ignore[operator]
            raise BadAnswerError("The scores hold NaN or infinity.")
    return np.array(values, np.float64)
