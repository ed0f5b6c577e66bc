"""What a model must reach, such as `labels>=50%`, and whether a figure shows that it does."""

import bisect
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from art_vit.errors import UserError
from art_vit.evaluation.figures import Figure
from art_vit.evaluation.intervals import VOID, Share, final_interval
from art_vit.plurals import counted
from art_vit.threats.access import FIGURES, figure_name

Status = Literal["met", "failed", "too_few_images", "void", "not_measured"]
_BOUND = r"\s*(?P<figure>[\w -]{1,40}?)\s*(?:>=|≥)\s*(?P<least>\d{1,4}(?:\.\d{0,6})?|\.\d{1,6})\s*(?P<percent>%?)"
_OF_CLASSES = r"(?:(?:for|in) (?:every|each)|per) class"
_OF_SUBMISSIONS = r"over (?P<submissions>[1-9]\d{0,3}) submissions?"
_FORM = re.compile(
    rf"{_BOUND}(?P<early> ?{_OF_CLASSES})?(?: ?{_OF_SUBMISSIONS})?(?P<late> ?{_OF_CLASSES})?", re.ASCII | re.IGNORECASE
)
_MOST_IMAGES_ADVISED = 10**6
_WORST_FIRST = ("failed", "void", "too_few_images", "not_measured", "met")
_NO_START = (
    "It rests on images for which the attacks never got a wrong answer to start from, however much they changed them. "
    "Allow more queries, and give images of several classes."
)


@dataclass(frozen=True)
class Requirement:
    """`figure` is `"clean"` or a threat model, and `least` is a share of all images.

    :param per_class: Each class of the data must reach it.
    :param submissions: An image counts only if it gets the right answer so many times running.
    """

    figure: str
    least: float
    per_class: bool = False
    submissions: int = 1

    @classmethod
    def parse(cls, text: str | Self) -> Self:
        if isinstance(text, cls):
            return text
        found = _FORM.fullmatch(" ".join(text.split())) if isinstance(text, str) else None
        if found is None:
            raise UserError(
                f"Write a requirement as 'labels>=50%', in quotes for the shell, not as {text!r:.60}. It may end in "
                "'for every class' or 'over 10 submissions'."
            )
        figure = figure_name(found["figure"], "require", FIGURES)
        least = float(found["least"]) / (100 if found["percent"] else 1)
        if least >= 1 and found["percent"]:
            raise UserError(f"The requirement {text!r} must be below 100%. No number of images can prove 100%.")
        if least >= 1:
            raise UserError(f"The requirement {text!r} must be below 100%. For per cent, write {found['least']}%.")
        return cls(figure, least, bool(found["early"] or found["late"]), int(found["submissions"] or 1))

    @property
    def scope(self) -> str:
        """The words after the number, with a space before them."""
        classes = " for every class" if self.per_class else ""
        return classes + (f" over {self.submissions} submissions" if self.submissions > 1 else "")

    def check_draws(self, draws: int) -> None:
        if self.submissions > draws:
            raise UserError(
                f"The requirement '{self}' needs at least {self.submissions} draws of each image, and there are "
                f"{draws}. Lower it, or raise the draws."
            )

    def __str__(self) -> str:
        return f"{self.figure}>={self.least * 100:.8g}%{self.scope}"


def parse_requirements(texts: str | Iterable[str | Requirement]) -> list[Requirement]:
    return list(dict.fromkeys(map(Requirement.parse, [texts] if isinstance(texts, str) else texts)))


@dataclass(frozen=True)
class Check:
    """One requirement against one figure.

    :param share: None where the figure was not measured.
    :param reason: Why it is void, or was not measured.
    :param subject: The model that it concerns, where there are several.
    :param class_name: For a requirement on every class, the one that decides it, of which `share` is the figure.
    :param class_share: That class's part of all the images.
    """

    requirement: Requirement
    share: Share | None
    reason: str = ""
    subject: str = ""
    class_name: str = ""
    class_share: float = 1.0

    @classmethod
    def of(cls, requirement: Requirement, figure: Figure, subject: str = "") -> Self:
        """For every class, the check of the class that is furthest from meeting the requirement."""
        if not len(figure.labels):
            return cls(requirement, None, "No image was finished.", subject)
        checks = []
        for label in figure.classes if requirement.per_class else [None]:
            check = cls(requirement, figure.share_of(label, requirement.submissions), " ".join(figure.void), subject)
            if label is not None:
                part = float(np.mean(figure.labels == label))
                check = replace(check, class_name=figure.class_name(label), class_share=part)
            if check.share and check.status == "met":
                attacked = replace(check, share=figure.without_doubts().share_of(label, requirement.submissions))
                if attacked.status != "met":
                    check = replace(check, share=replace(check.share, mark=VOID), reason=_NO_START)
            checks.append(check)
        return min(checks, key=cls.rank)

    def rank(self) -> tuple[int, float]:
        """A key that sorts the checks that are furthest from being met first."""
        return _WORST_FIRST.index(self.status), self.share.low if self.share and self.share.count else 0.0

    @property
    def status(self) -> Status:
        if self.share is None:
            return "not_measured"
        if not self.share.count:
            return "too_few_images" if self.class_name else "not_measured"
        # A void figure is too high, so it can still show a failure.
        if self.share.high < self.requirement.least:
            return "failed"
        if self.share.mark:
            return "void"
        return "met" if self.share.low >= self.requirement.least else "too_few_images"

    @property
    def images_needed(self) -> int | None:
        """How many images in all would settle it, if the share stayed as it is. None if over a million, or settled."""
        if self.share is None or not self.share.count or self.status != "too_few_images":
            return None
        value = self.share.value
        least = self.requirement.least

        def settles(count: int) -> bool:
            low, high = final_interval(value * count, count)
            return low >= least or high < least

        count = bisect.bisect_left(range(_MOST_IMAGES_ADVISED + 1), True, self.share.count + 1, key=settles)
        count = math.ceil(count / self.class_share)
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
        if not share.count:
            return f"None of the finished images is of the class {self.class_name}."
        figure = f"The figure of the weakest class, {self.class_name}," if self.class_name else "The figure"
        found = (
            f"{figure} is {share.value:.1%} of {counted(share.count, 'image')}, so the true one probably lies "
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
        subject = f"{self.subject}, " if self.subject else ""
        return f"{subject}{self.requirement}: {self.headline}. {self.explanation}"
