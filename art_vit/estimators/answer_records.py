"""What the watch on a black box remembers: single answers, and spells of one constant answer."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch

from art_vit.estimators.scores import same_answers, top_classes

# A share of the largest score. Half precision and 8-bit weights move scores by less from one batch to another.
_TOLERANCE = 0.02
_IMAGES_PER_SPELL = 3
_KEPT_PER_SPELL = 16
# In nats, by how often the spell's answer came before it.
_SURPRISE_PER_IMAGE = 4


@dataclass(eq=False)
class Record:
    """An image, and the answer that it got `times` in a row, from its first on.

    :param batch: All images of the first call, since they may sway one another's rounding.
    """

    batch: np.ndarray
    position: int
    answer: np.ndarray
    times: int = 1
    scores_vary: bool = False
    has_differed: bool = False

    @property
    def image(self) -> np.ndarray:
        return self.batch[self.position]

    @cached_property
    def label(self) -> int:
        return int(top_classes(torch.from_numpy(self.answer)))

    def matches(self, first: np.ndarray, second: np.ndarray) -> bool:
        if self.scores_vary:
            return top_classes(torch.from_numpy(first)).equal(top_classes(torch.from_numpy(second)))
        return np.array_equal(first, second) or bool(same_answers(first, second, _TOLERANCE))

    def note(self, answer: np.ndarray) -> bool:
        """Count one more answer, and return whether it is the known one."""
        if self.times == 1 and not self.matches(self.answer, answer):
            self.scores_vary = True
        agrees = self.matches(self.answer, answer)
        self.has_differed |= not agrees
        self.times += not self.has_differed
        return agrees

    def odds_after(self, rounds: int) -> int:
        """Independent draws come in any order alike, so only one order in C(times + rounds, times) is this one."""
        return math.comb(self.times + rounds, rounds)


@dataclass
class Spell:
    """Answers in a row that are all the same."""

    answer: bytes = b""
    length: int = 0
    surprise: float = 0.0
    records: list[Record] = field(default_factory=list)
    stride: int = 1
    due: int = 0
    calls: set[int] = field(default_factory=set)

    def add(self, record: Record, call: int, least_distance: float) -> None:
        """Keep a few queries from all over the spell. Those about one image often agree, and are no evidence."""
        if self.length >= self.due and all(distance(each, record) > least_distance for each in reversed(self.records)):
            self.records.append(record)
            self.due = self.length + self.stride
        self.length += 1
        self.calls.add(call)
        if len(self.records) > _KEPT_PER_SPELL:
            self.records = self.records[::2]
            self.stride *= 2

    @property
    def sample(self) -> list[Record]:
        """The queries to ask again at first. With few classes, some of them are rightly answered so."""
        count = max(_IMAGES_PER_SPELL, self.surprise / _SURPRISE_PER_IMAGE)
        return self.records[1 :: math.ceil(len(self.records) / count)]


def distance(first: Record, second: Record) -> float:
    """The mean difference between two queries' pixels."""
    return float(np.abs(first.image - second.image).mean())
