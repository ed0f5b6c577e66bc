"""What a model must reach, such as `labels>=50%`, and whether a figure shows that it does."""

import bisect
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Self

from art_vit.checks import check_choice
from art_vit.errors import UserError
from art_vit.evaluation.attackers import ALL_THREAT_MODELS
from art_vit.evaluation.intervals import Share, final_interval
from art_vit.plurals import counted

CLEAN = "clean"
Status = Literal["met", "failed", "too_few_images", "void", "not_measured"]
_FORM = re.compile(r"\s*([\w -]{1,40}?)\s*(?:>=|≥)\s*(\d{1,4}(?:\.\d{0,6})?|\.\d{1,6})\s*(%?)\s*", re.ASCII)
_MOST_IMAGES_ADVISED = 10**6


@dataclass(frozen=True)
class Requirement:
    """`figure` is `"clean"` or a threat model, and `least` is a share of all images."""

    figure: str
    least: float

    @classmethod
    def parse(cls, text: str | Self) -> Self:
        if isinstance(text, cls):
            return text
        found = _FORM.fullmatch(text) if isinstance(text, str) else None
        if found is None:
            raise UserError(f"Write a requirement as 'labels>=50%', in quotes for the shell, not as {text!r:.60}.")
        figure = re.sub("[ -]", "_", found[1].lower())
        least = float(found[2]) / (100 if found[3] else 1)
        check_choice("require", figure, [CLEAN, *ALL_THREAT_MODELS])
        if least >= 1:
            cure = (
                "No number of images can prove an accuracy of 100%" if found[3] else f"For per cent, write {found[2]}%"
            )
            raise UserError(f"The requirement {text!r} must be below 100%. {cure}.")
        return cls(figure, least)

    def __str__(self) -> str:
        return f"{self.figure}>={self.least * 100:.8g}%"


def parse_requirements(texts: str | Iterable[str | Requirement]) -> list[Requirement]:
    return list(dict.fromkeys(map(Requirement.parse, [texts] if isinstance(texts, str) else texts)))


@dataclass(frozen=True)
class Check:
    """One requirement against one figure.

    :param share: None where the figure was not measured.
    :param reason: Why it is void, or was not measured.
    :param subject: The model that it concerns, where there are several.
    """

    requirement: Requirement
    share: Share | None
    reason: str = ""
    subject: str = ""

    @property
    def status(self) -> Status:
        if self.share is None or not self.share.count:
            return "not_measured"
        # A void figure is too high, so it can still show a failure.
        if self.share.high < self.requirement.least:
            return "failed"
        if self.share.mark:
            return "void"
        return "met" if self.share.low >= self.requirement.least else "too_few_images"

    @property
    def images_needed(self) -> int | None:
        """How many images in all would settle it, if the share stayed as it is. None if over a million, or settled."""
        if self.share is None or self.status != "too_few_images":
            return None
        value = self.share.value
        least = self.requirement.least

        def settles(count: int) -> bool:
            low, high = final_interval(value * count, count)
            return low >= least or high < least

        count = bisect.bisect_left(range(_MOST_IMAGES_ADVISED + 1), True, self.share.count + 1, key=settles)
        return count if count <= _MOST_IMAGES_ADVISED else None

    @property
    def headline(self) -> str:
        words = {"too_few_images": "too few images to tell", "not_measured": "not measured"}
        return words.get(self.status, self.status)

    @property
    def explanation(self) -> str:
        if self.share is None or self.status == "not_measured":
            return self.reason
        share = self.share
        found = (
            f"The figure is {share.value:.1%} of {counted(share.count, 'image')}, so the true one probably lies "
            f"between {share.low:.1%} and {share.high:.1%}."
        )
        if self.status == "void":
            return f"The figure of {share.value:.1%} cannot be trusted. {self.reason}"
        if self.status != "too_few_images":
            return found
        if (needed := self.images_needed) is None:
            return f"{found} That is so near the requirement that a million images would not tell."
        outcome = "is met" if share.value > self.requirement.least else "fails"
        return (
            f"{found} If the figure stays the same, about {needed:,} images would show that the requirement {outcome}."
        )

    def __str__(self) -> str:
        return f"{f'{self.subject}, ' * bool(self.subject)}{self.requirement}: {self.headline}. {self.explanation}"
