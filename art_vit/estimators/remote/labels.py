"""From an endpoint's labels to the columns of `predict`."""

import re
from collections import Counter
from collections.abc import Mapping

import numpy as np

from art_vit.checks import check_choice
from art_vit.data.errors import DataError
from art_vit.data.labels import ModelClasses
from art_vit.estimators.remote.answers import Answer
from art_vit.estimators.remote.errors import BadAnswerError

KINDS = ("labels", "top_k", "scores")
# Where scores are logits, this far below the lowest is a probability of 0.
_FAR_BELOW = 100.0


class Columns:
    """A column for each of `count` classes and, with `has_other`, a last one for the labels that fit none.

    :ivar kind: The most that any answer has shown, out of `KINDS`.
    :ivar unknown: For each label that fits no class, how often it was the top answer.
    """

    def __init__(
        self, names: list[str] | None, count: int, has_other: bool, label_map: Mapping[str, str | int | None]
    ) -> None:
        self.width = count + has_other
        self.other = count if has_other else None
        self.kind: str | None = None
        self.unknown: Counter[str] = Counter()
        self._names = names or []
        self._classes = ModelClasses(names, count)
        self._count = count
        self._column_of = {str(label): self._mapped(target) for label, target in label_map.items()}
        self._mapped_by_user = set(self._column_of)
        self._label_of: dict[int, str] = {}

    @property
    def settings(self) -> object:
        """What decides the column of each label."""
        return self._names, self.width, sorted((label, self._column_of[label]) for label in self._mapped_by_user)

    def row(self, answer: Answer) -> np.ndarray:
        """The scores of one image. The largest is the endpoint's top answer; in a tie, the one that it listed first."""
        scores = np.ones(1) if answer.scores is None else answer.scores
        if answer.labels is not None:
            columns = self._columns(answer.labels)
        elif len(scores) == self._count:
            columns = list(range(self._count))
        else:
            raise BadAnswerError(f"The answer has {len(scores)} scores with no labels, for {self._count} classes.")
        row = np.full(self.width, 0 if scores.min() >= 0 else scores.min() - _FAR_BELOW, np.float32)
        np.maximum.at(row, columns, scores.astype(np.float32))
        top = int(scores.argmax())
        if row.argmax() != columns[top]:
            row[columns[top]] += max(1e-5 * abs(scores[top]), 1e-30)
        if answer.labels and columns[top] == self.other and answer.labels[top] not in self._mapped_by_user:
            self.unknown[answer.labels[top]] += 1
        self._observe(scores, columns)
        return row

    def _observe(self, scores: np.ndarray, columns: list[int]) -> None:
        # A lone score of 1, or a one-hot row, is a label in another form.
        if scores.max() == 1 and np.count_nonzero(scores) == 1:
            kind = "labels"
        else:
            kind = "scores" if len(set(columns) - {self.other}) == self._count else "top_k"
        self.kind = max(kind, self.kind or kind, key=KINDS.index)

    def _mapped(self, target: str | int | None) -> int:
        choices = [*self._names, *range(self._count), *([] if self.other is None else [None])]
        check_choice("label_map", target, choices)
        return self._count if target is None else self._names.index(target) if isinstance(target, str) else target

    def _columns(self, labels: list[str]) -> list[int]:
        new = [label for label in dict.fromkeys(labels) if label not in self._column_of]
        if new:
            # Exact names claim their classes first.
            new.sort(key=lambda label: label not in self._names)
            for label, fitting in zip(new, self._fitting_names(new), strict=True):
                self._column_of[label] = self._column(label, fitting or self._fitting_numbers(label))
        return [self._column_of[label] for label in labels]

    def _fitting_names(self, labels: list[str]) -> list[set[int]]:
        """By the rules for labels in data. Either side may be the one that lists synonyms, as "tabby, tabby cat"."""
        backwards: list[set[int]] = [set() for _ in labels]
        for column, positions in enumerate(ModelClasses(labels, len(labels))._candidates(self._names)):
            for position in positions:
                backwards[position].add(column)
        return [found or other for found, other in zip(self._classes._candidates(labels), backwards, strict=True)]

    def _fitting_numbers(self, label: str) -> set[int]:
        """A class index, transformers' LABEL_3, or a WordNet id."""
        # Among the classes "3" and "7", the answer "1" is another digit, and not the second class.
        if any(name.isdecimal() for name in self._names):
            return set()
        try:
            indices = self._classes.from_text([re.sub(r"^LABEL_(?=\d+$)", "", label)], lambda _: "").labels
        except DataError:
            return set()
        return set() if indices is None else {int(indices[0])}

    def _column(self, label: str, fitting: set[int]) -> int:
        if len(fitting) > 1:
            raise BadAnswerError(
                f"The label {label!r} fits the classes {sorted(fitting)}. Say in `label_map` which one it means."
            )
        if fitting:
            column = min(fitting)
            holder = self._label_of.setdefault(column, label)
            if holder == label:
                return column
            if holder not in self._names:
                raise BadAnswerError(
                    f"The labels {holder!r} and {label!r} both fit class {column}. Say in `label_map` what each means."
                )
        if self.other is None:
            raise BadAnswerError(f"The label {label!r} is not an index of {self._count} classes. Give `class_names`.")
        return self.other
