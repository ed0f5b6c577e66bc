"""A verdict in plain words: how an assessment's page and a study's report both open."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from art_vit.evaluation import Share
from art_vit.evaluation.requirements import CLEAN, Check
from art_vit.studies.planning import radius_label
from art_vit.threats.constraint import GREY_LEVELS


class Attacker(NamedTuple):
    called: str
    needs: str


ATTACKERS = {
    CLEAN: Attacker("No attack", "the images as they are"),
    "labels": Attacker("Sees the answers", "can send images, and read which class comes back"),
    "queries": Attacker("Sees the scores", "can also read how sure the model is"),
    "surrogate": Attacker("Has a similar model", "sees the scores, and owns another model for the task"),
    "public_weights": Attacker("Has the weights", "has a copy of the model without its defences"),
    "white_box": Attacker("Has everything", "has a copy of the model with its defences"),
}


@dataclass
class Bar:
    """One figure. `attacks` names those that it rests on."""

    figure: str
    share: Share
    void: list[str] = field(default_factory=list)
    attacks: list[str] = field(default_factory=list)

    @property
    def attacker(self) -> Attacker:
        return ATTACKERS[self.figure]


@dataclass
class Panel:
    """One model at one radius, with all its figures on the same images.

    :param only_correct: The images were chosen among those that the undefended models get right.
    """

    subject: str
    eps: float
    norm: float
    bars: list[Bar]
    untested: dict[str, str]
    checks: list[Check]
    only_correct: bool = False
    max_queries: int | None = None

    @property
    def radius(self) -> str:
        return radius_label(self.eps, self.norm)

    @property
    def base(self) -> str:
        return "images that the undefended model gets right" if self.only_correct else "images"

    @property
    def nb_images(self) -> int:
        return max((bar.share.count for bar in self.bars), default=0)

    @property
    def change(self) -> str:
        if self.norm == math.inf and self.eps <= 1:
            return f"change every pixel by up to {self.eps * GREY_LEVELS:.3g} of its {GREY_LEVELS} brightness levels"
        return f"change each image by a distance of up to {self.radius}"

    @property
    def weakest(self) -> Bar | None:
        """Among equals, the attacker who needs least."""
        sound = [bar for bar in self.bars if bar.figure != CLEAN and bar.share.count and not bar.share.mark]
        return min(sound, key=lambda bar: round(100 * bar.share.value), default=None)

    @property
    def sentence(self) -> str:
        if not self.nb_images:
            return "No image was finished, so there is no figure."
        clean = next(bar.share.value for bar in self.bars if bar.figure == CLEAN)
        start = f"Of 100 {self.base}, {clean * 100:.0f} get the right answer with no attack."
        if (weakest := self.weakest) is None:
            return f"{start} No figure under attack can be trusted."
        who = weakest.attacker.called[0].lower() + weakest.attacker.called[1:]
        return (
            f"{start} Under attack, {weakest.share.value * 100:.0f} of the 100 still do. That is against an attacker "
            f"who {who}, and who may {self.change}."
        )

    def marks(self, bar: Bar) -> list[float]:
        """The requirements that were checked on this very figure. A study checks clean accuracy on other images."""
        own = [check for check in self.checks if check.requirement.figure == bar.figure]
        return [check.requirement.least for check in own if check.share == bar.share]


class NextStep(NamedTuple):
    advice: str
    command: str = ""


@dataclass
class Verdict:
    """`panels` come in the order in which a reader should see them."""

    title: str
    panels: list[Panel]
    next_steps: list[NextStep]
    warnings: list[str]

    @property
    def checks(self) -> list[Check]:
        return [check for panel in self.panels for check in panel.checks]

    @property
    def met(self) -> bool | None:
        return all(check.status == "met" for check in self.checks) if self.checks else None

    @property
    def headline(self) -> str:
        statuses = [check.status for check in self.checks]
        if not statuses:
            is_empty = self.panels and not any(panel.nb_images for panel in self.panels)
            return "The run stopped before it had a result." if is_empty else "No requirement was set."
        if self.met:
            return (
                "Met: the requirement holds." if len(statuses) == 1 else f"Met: all {len(statuses)} requirements hold."
            )
        if failed := statuses.count("failed"):
            which = "the requirement" if len(statuses) == 1 else f"{failed} of {len(statuses)} requirements"
            unsettled = len(statuses) - failed - statuses.count("met")
            return f"Not met: {which} failed{f', and {unsettled} more could not be settled' * bool(unsettled)}."
        if "void" in statuses:
            return "Not met: a figure cannot be trusted."
        return (
            "Not met: a figure was not measured." if "not_measured" in statuses else "Not met: too few images to tell."
        )
