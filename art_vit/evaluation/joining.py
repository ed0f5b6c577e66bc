"""The worst case over attacks that were judged apart on the same images, as a study's cells are."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from art_vit.evaluation.faults import UNAWARE, is_clear_gain, masking_reasons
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
        """Whether it makes up for a void result.

        That attack might have been the strongest, so only the whole line-up can. One that merely ignores a model's
        noise is also replaced by any attack that does not.
        """
        if self.void or misled.is_required or "target" in self.value.records:
            return False
        is_alike = self.value.change == misled.value.change and misled.threat in THREAT_MODELS[self.threat].included
        return is_alike and (self.is_line_up or misled.void == [UNAWARE])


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
    worst = _joined(threat, found)
    worst.void = void_reasons_of([each for each in found if each.threat == threat], worst.held)
    if threat == "white_box" and worst.held.any():
        worst.void = worst.void or beaten_gradients(found)
    return worst


def beaten_gradients(found: Sequence[Judged]) -> list[str]:
    """Why the figure of the gradient attacks alone is void, if the others clearly do better."""
    own = [each.value.records["held"] for each in found if each.threat == "white_box"]
    if not own:
        return []
    held = np.min(own, axis=0)
    worst = _joined("white_box", found)
    return masking_reasons({"held": held, "misled": is_clear_gain(held - worst.records["held"], worst.draws)})


def _joined(threat: str, found: Sequence[Judged]) -> ThreatFigure:
    own = [each for each in found if each.threat == threat]
    first = min(own, key=lambda each: (not each.is_required, bool(each.void), not each.is_line_up))
    # A line-up's worst case holds those of its weaker attackers already.
    others = [each for each in found if each is not first and not (first.is_line_up and each.name == first.name)]
    counted = [first, *(each for each in others if each.threat in THREAT_MODELS[threat].included)]

    held = np.stack([each.value.records["held"] for each in counted])
    names = np.array([np.full(held.shape[1], each.name) for each in counted], object)
    names[0] = first.value.records.get("attack", first.name)
    chosen = strongest(held, first.value.draws), np.arange(held.shape[1])
    records = first.value.records | {"held": held[chosen], "attack": names[chosen]}
    return ThreatFigure(records, first.value.change, first.value.draws, threat=threat)
