"""A threat model's worst case, from the cascade's records. Shards add up, since each figure comes from them alone."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from art_vit.evaluation.faults import CONSTANT, is_constant, void_reasons
from art_vit.evaluation.figures import Figure
from art_vit.evaluation.intervals import Share
from art_vit.evaluation.results import Evaluation
from art_vit.threats import Ball, Change
from art_vit.threats.access import CLEAN

Columns = dict[str, np.ndarray]
_OF_ALL_THREATS = ("label", "clean_correct", "answer", "has_other_answer", "is_proved")
_OF_A_SHARD = ("clean_answers", "is_random", "example ")
_IDLE = "The attacks changed no image, so their failure says nothing of the model. Mend them."


@dataclass
class ThreatFigure(Evaluation):
    """The worst case under one threat model: each image's strongest example, scored on fresh draws.

    Under the name `proved` it is the lower bound instead, in which only the proved images count.

    :param is_final: These are all the images that were planned.
    :param images: In an assessment, their indices in `x`.
    """

    threat: str = ""
    is_final: bool = True
    images: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64), repr=False)

    @classmethod
    def of(cls, threat: str, columns: Columns, change: Change, draws: int, is_final: bool = True) -> Self:
        """From the columns of `per_image`."""
        records = columns_of(f"{threat} ", columns)
        void = void_reasons(records)
        is_attacked = (records["held"] > 0) & ~records.get("is_proved", np.False_)
        if not isinstance(change, Ball) and is_attacked.any() and not records["distance"].any():
            void.append(_IDLE)
        return cls(records, change, draws, void=void, threat=threat, is_final=is_final)

    @property
    def share(self) -> Share:
        """The robust accuracy, as a share of all the images, with its interval."""
        return self.figure().share

    @property
    def attack(self) -> np.ndarray:
        """For each image, the attack that made its example. It is empty where there was none."""
        return self.records["attack"]

    @property
    def spared(self) -> np.ndarray:
        """Whether the image withstood gradient attacks, and therefore skipped the long query attacks."""
        return self.records["spared"]

    @property
    def winners(self) -> dict[str, int]:
        """For each attack, the number of images that it was the one to break."""
        is_broken = (self.held < 0.5) & (2 * self.records["clean_correct"] >= self.draws)
        return dict(Counter(str(attack) for attack in self.attack[is_broken] if attack).most_common())

    def figure(self, **facts: Any) -> Figure:
        """`facts` are further fields of the `Figure`."""
        own = self.records["held"], self.draws, self.records["label"], self.void, list(self.winners)
        return Figure(self.threat, *own, self.records.get("no_start", False), self.is_final, self.error, **facts)


def per_image(shards: Sequence[Mapping[str, np.ndarray]], threat_models: Sequence[str] = ()) -> Columns:
    """The cascade's columns that have an entry for each image, joined over the shards.

    `label`, `clean_correct`, `answer`, `has_other_answer` and `is_proved` concern the clean images. The others are the
    records of an `Evaluation`, with `attack`, `spared`, `no_start` and `misled`, each after its figure's name.

    :param threat_models: Those that get empty columns if there is no shard.
    """
    if not shards:
        own = [f"{threat} {name}" for threat in threat_models for name in ("held", "distance", "attack", "spared")]
        return dict.fromkeys([*_OF_ALL_THREATS, *own], np.zeros(0, np.int64)) | {"is_proved": np.zeros(0, bool)}
    names = [name for name in shards[0] if not name.startswith(_OF_A_SHARD) and all(name in each for each in shards)]
    return {name: np.concatenate([shard[name] for shard in shards]) for name in names}


def columns_of(prefix: str, columns: Columns) -> Columns:
    own = {name.removeprefix(prefix): values for name, values in columns.items() if name.startswith(prefix)}
    return {name: columns[name] for name in _OF_ALL_THREATS if name in columns} | own


def clean_figure(records: Columns, draws: int, **facts: Any) -> Figure:
    void = [CONSTANT] if is_constant(records) else []
    return Figure(CLEAN, records["clean_correct"], draws, records["label"], void, **facts)
