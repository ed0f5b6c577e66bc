"""The worst case over attacks that were judged apart on the same images, as a study's cells are."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from art_vit.evaluation.faults import TOLERANCE, is_clear_gain, masking_reasons
from art_vit.evaluation.results import Evaluation
from art_vit.evaluation.worst_case import ThreatFigure
from art_vit.threats import THREAT_MODELS


class Judged(NamedTuple):
    """The result of one attack, or of the whole line-up, with the threat model whose access it needs.

    :param is_required: A requirement rests on it, so no other attack can stand in for it.
    """

    threat: str
    name: str
    value: Evaluation
    void: list[str]
    is_required: bool = False

    @property
    def is_line_up(self) -> bool:
        return isinstance(self.value, ThreatFigure)

    def replaces(self, misled: "Judged") -> bool:
        """Whether it makes up for a void result. That one is too high, so any attack that leaves more is too."""
        if self.void or misled.is_required or self.value.change != misled.value.change:
            return False
        is_as_low = self.is_line_up or self.value.held.mean() <= misled.value.held.mean() + TOLERANCE
        return is_as_low and misled.threat in THREAT_MODELS[self.threat].included


def strongest(held: np.ndarray, draws: int) -> np.ndarray:
    """For each image, the attack that counts, from the draws (attack, image) on which each failed.

    There are no separate draws to choose on. So a mix of attacks counts only where the draws all agree, and otherwise
    the lowest single figure does.
    """
    return held.argmin(0) if np.isin(held, (0, draws)).all() else np.full(held.shape[1], held.sum(1).argmin())


def void_reasons_of(found: Sequence[Judged], held: np.ndarray) -> list[str]:
    """Why the worst case `held` is void. Where nothing is left, no fault of an attack can have made it too high."""
    unreplaced = [each for each in found if each.void and not any(other.replaces(each) for other in found)]
    return unreplaced[0].void if unreplaced and held.any() else []


def worst_of(threat: str, found: Sequence[Judged]) -> ThreatFigure:
    """One threat model's worst case under one change. The examples of weaker attackers count too."""
    own = [each for each in found if each.threat == threat]
    own.sort(key=lambda each: (not each.is_required, bool(each.void), not each.is_line_up))
    first = own[0]
    # A line-up's worst case holds those of its weaker attackers already.
    others = [each for each in found if each is not first and not (first.is_line_up and each.name == first.name)]
    counted = [first, *(each for each in others if each.threat in THREAT_MODELS[threat].included)]

    draws = first.value.draws
    held = np.stack([each.value.records["held"] for each in counted])
    names = np.array([np.full(held.shape[1], each.name) for each in counted], object)
    names[0] = first.value.records.get("attack", first.name)
    chosen = strongest(held, draws), np.arange(held.shape[1])
    records = first.value.records | {"held": held[chosen], "attack": names[chosen]}

    void = void_reasons_of(own, records["held"])
    if threat == "white_box" and not void:
        by_gradients = np.min([each.value.records["held"] for each in own], axis=0)
        void = masking_reasons(records | {"misled": is_clear_gain(by_gradients - records["held"], draws)})
    return ThreatFigure(records, first.value.change, draws, void=void, threat=threat)
