"""The forms that an endpoint's answer for one image may take."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from art_vit.data.spelling import bare, words
from art_vit.estimators.remote.errors import BadAnswerError, TransientError

_LONGEST_LABEL = 300
_LARGEST_SCORE = float(np.finfo(np.float32).max)
_ROUNDING = 1e-3
_FORMS = 'Expected [{"label": "cat", "score": 0.9}, …], {"cat": 0.9, …}, one score for each class, or a label.'

# The fields of a JSON object, without case or punctuation. Where several are there, the first in this order is read.
_LABEL_FIELDS = (
    *("label", "labelname", "classname", "predictedlabel", "predictedclass", "class", "category", "prediction"),
    *("tagname", "displayname", "classid", "classindex", "classidx", "labelid", "result", "output"),
)
_SCORE_FIELDS = ("score", "confidence", "probability", "prob", "conf")
_LABELS_FIELDS = ("labels", "classnames", "classes", "displaynames")
_SCORES_FIELDS = ("scores", "probabilities", "probs", "confidences", "logits")
_WRAPPERS = (*_SCORES_FIELDS, "predictions", "prediction", "results", "result", "outputs", "output", "data")
_STATUS_FIELDS = ("status", "code", "statuscode", "message", "detail", "reason", "error")
# The last words of the names of numbers that are no scores, such as `latency_ms`.
_BOOKKEEPING = {
    *("latency", "ms", "seconds", "time", "timestamp", "duration", "elapsed", "took"),
    *("id", "version", "status", "code", "error", "after", "count", "threshold"),
}
_ERROR_STATUSES = range(400, 600)
_REJECTION = re.compile(r"(input |image )?(reject(ed|ion)?|abstain(ed)?|abstention)([ _:.!].*)?|-1", re.IGNORECASE)
OUTAGE = re.compile(
    r"(?<!no )\b(busy|unavailable|overloaded|try again|retry|rate.?limit\w*|too many|quota|throttled|timed? ?out|error|"
    r"failed|maintenance|not ready|is loading|warming up)\b|^loading\W*$",
    re.IGNORECASE,
)


class Answer(NamedTuple):
    """Without `labels`, the scores are in the order of the classes. Without `scores`, there is one label.

    With neither, the endpoint has rejected the image. `decision` is a label that it gave beside a list of scores.
    """

    labels: list[str] | None = None
    scores: np.ndarray | None = None
    decision: str | None = None


def means_rejected(text: str) -> bool:
    return _REJECTION.fullmatch(text) is not None and not OUTAGE.search(text)


def decoded(content: bytes) -> object:
    """Decode JSON, or a label as plain text."""
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        text = content.decode("utf-8-sig", errors="replace").strip()
    if text.startswith(("<", "{", "[")) or "\ufffd" in text:
        raise BadAnswerError(f"The answer is neither JSON nor a label. {_FORMS}")
    return text


def read_answer(value: Any, is_class: Callable[[str], bool]) -> Answer:
    """Find the labels and the scores in one answer. A notice of an outage raises `TransientError`."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if _is_label(value):
        return Answer([_label(value)])
    if isinstance(value, Mapping):
        return _read_object(value, is_class)
    if not isinstance(value, list | tuple):
        raise BadAnswerError(f"The answer holds no classification. {_FORMS}")
    if not value:
        return Answer()
    if len(value) == 1 or all(isinstance(item, str) for item in value):
        return read_answer(value[0], is_class)
    if not isinstance(value[0], Mapping):
        return Answer(scores=_scores(value))
    entries = [read_answer(item, is_class) for item in value]
    if all(entry.scores is None for entry in entries):
        return entries[0]
    labels = [label for entry in entries for label in entry.labels or []]
    scores = [score for entry in entries if entry.scores is not None for score in entry.scores]
    return _paired(labels, scores)


def _read_object(value: Mapping[Any, Any], is_class: Callable[[str], bool]) -> Answer:
    numbers = {str(key): each for key, each in value.items() if _is_number(each)}
    # A class may have the name of a field, such as "error".
    classes = {key: score for key, score in numbers.items() if is_class(key)}
    fields = {bare(str(key)): each for key, each in value.items() if str(key) not in classes}
    status = [each for name in _STATUS_FIELDS if isinstance(each := fields.get(name), str | int)]
    reports_outage = any(each in _ERROR_STATUSES or OUTAGE.search(str(each)) for each in status)
    is_rejected = fields.get("rejected") is True or any(
        isinstance(each, str) and means_rejected(each) for each in status
    )
    if is_rejected and not reports_outage:
        return Answer()
    if reports_outage or fields.get("error") or fields.get("success") is False:
        raise TransientError("The answer reports a failure.", answered=True)

    label_fields = _LABEL_FIELDS + (("name",) if fields.keys() & _SCORE_FIELDS else ())
    label = _first(fields, label_fields, _is_label)
    decision = None if label is None else _label(label)
    if decision is None and _first(fields, label_fields, lambda each: each is None, absent=False) is None:
        return Answer()
    labels = _first(fields, _LABELS_FIELDS, _is_container)
    scores = _first(fields, _SCORES_FIELDS, _is_container)
    if labels is not None and scores is not None:
        return _paired([_label(each) for each in labels], scores)._replace(decision=decision)
    if (inner := _first(fields, _WRAPPERS + _LABELS_FIELDS, _is_container)) is not None:
        return read_answer(inner, is_class)._replace(decision=decision)
    if decision is not None:
        score = _first(fields, _SCORE_FIELDS, lambda each: each is not None)
        return Answer([decision], None if score is None else _scores([score]))

    # What is left maps labels to scores. Where those of the classes add up to 1, no larger number is a probability.
    shares = _scores(list(classes.values()))
    is_complete = abs(shares.sum() - 1) < _ROUNDING and (shares >= 0).all()
    scored = {
        key: score
        for key, score in numbers.items()
        if key in classes or not (_is_bookkeeping(key) or (is_complete and abs(score) > 1))
    }
    if not scored or any(is_class(str(key)) for key in value if str(key) not in numbers):
        raise BadAnswerError(f"The answer holds no classification. {_FORMS}")
    return _paired([_label(key) for key in scored], list(scored.values()))


def _first(fields: dict[str, Any], names: Sequence[str], fits: Callable[[Any], bool], absent: Any = None) -> Any:
    return next((fields[name] for name in names if name in fields and fits(fields[name])), absent)


def _paired(labels: list[str], scores: Sequence[object]) -> Answer:
    if len(labels) != len(scores):
        raise BadAnswerError(f"The answer has {len(labels)} labels and {len(scores)} scores. {_FORMS}")
    return Answer(labels, _scores(scores)) if labels else Answer()


def _is_bookkeeping(key: str) -> bool:
    return not _BOOKKEEPING.isdisjoint(words(key)[-1:]) or bare(key) in _SCORE_FIELDS + _LABEL_FIELDS


def _is_container(value: object) -> bool:
    return isinstance(value, list | tuple | Mapping) or np.ndim(value) > 0  # type: ignore[arg-type]


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _is_label(value: Any) -> bool:
    return isinstance(value, str) or (_is_number(value) and value % 1 == 0)


def _label(value: Any) -> str:
    text = value.strip() if isinstance(value, str) else str(int(value)) if _is_label(value) else ""
    if not 0 < len(text) <= _LONGEST_LABEL or len(text.splitlines()) > 1:
        raise BadAnswerError(f"A label must be a whole number or one short line of text. {_FORMS}")
    return text


def _scores(values: Sequence[Any]) -> np.ndarray:
    for value in values:
        if not _is_number(value):
            raise BadAnswerError(f"A score is missing, or is not a number. {_FORMS}")
        if not -_LARGEST_SCORE <= value <= _LARGEST_SCORE:
            raise BadAnswerError("The scores hold NaN or infinity.")
    return np.array(values, np.float64)
