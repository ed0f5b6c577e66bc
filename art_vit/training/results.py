"""The figures before and after hardening, and how they are printed."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from art_vit.evaluation import cautions
from art_vit.evaluation.figures import class_name
from art_vit.evaluation.worst_case import ThreatFigure
from art_vit.threats.access import PROVED
from art_vit.training.watch import Watch, is_clearly_less

_MOST_CLASSES_SHOWN = 20


class Comparison(NamedTuple):
    """The white-box worst cases, or what is proved, of the starting and of the trained weights on the same images."""

    before: ThreatFigure
    after: ThreatFigure

    @property
    def only_harmed(self) -> bool:
        """Whether neither accuracy rose, and one of them clearly fell."""
        pairs = [(_right(self.after), _right(self.before))]
        if not self.before.void:
            pairs.append((self.after.held, self.before.held))
        return all(new.mean() <= old.mean() for new, old in pairs) and any(is_clearly_less(*pair) for pair in pairs)

    def described(self, class_names: Sequence[str] | None) -> str:
        """Both accuracies with their intervals, each class from the weakest on, and what speaks against the figures."""
        before, after = self
        lines = [f"{'':8}{'Clean accuracy':22}{self._kind} accuracy"]
        for name, result in ("Before", before), ("After", after):
            lines.append(f"{name:8}{result.shares['clean_accuracy']!s:22}{result.shares['robust_accuracy']}")
        if (after.records["held"] % after.draws).any():
            lines.append(f"Against {after.draws} submissions of each example: {after.under_persistence(after.draws)}")
        lines += self._class_lines(class_names)
        lines += [f"The robust accuracy before training is void. {reason}" for reason in before.void]
        lines += [f"Warning: {text}" for text in cautions.of_void(after.void)]
        if not (before.void or after.void or is_clearly_less(before.held, after.held)):
            lines.append(f"{self._kind} accuracy did not clearly rise. Try more images or epochs, or a smaller threat.")
        return "\n".join(lines)

    @property
    def _kind(self) -> str:
        return "Proved" if self.after.threat == PROVED else "Robust"

    def _class_lines(self, names: Sequence[str] | None) -> list[str]:
        before, after = self
        labels = after.records["label"]
        weakest_first = sorted(np.unique(labels).tolist(), key=lambda label: _right(after)[labels == label].mean())
        lines = [f"{'Class':22}{'Images':>6}  {'Clean':14}{self._kind}"]
        for label in weakest_first[:_MOST_CLASSES_SHOWN]:
            rows = labels == label
            clean = f"{_right(before)[rows].mean():.0%} to {_right(after)[rows].mean():.0%}"
            robust = " to ".join("void" if each.void else f"{each.held[rows].mean():.0%}" for each in self)
            lines.append(f"{class_name(names, label):22.21}{rows.sum():6}  {clean:14}{robust}")
        if len(weakest_first) > _MOST_CLASSES_SHOWN:
            lines.append(f"These are the {_MOST_CLASSES_SHOWN} weakest of {len(weakest_first)} classes.")
        return lines


class Hardening(list[float]):
    """Each epoch's mean loss, as in plain fine-tuning, with what the held-out images showed.

    :ivar before: The evaluation of the starting weights on the held-out images. `after` is that of the trained ones.
        After training for a proof, both are those of the proving classifier, and their robust accuracy is proved.
    :ivar held_out: The positions of those images in `x`. They neither trained nor chose the weights.
    :ivar checks: The step and both accuracies of each check during training, on some of the training images.
    :ivar kept_step: The step whose weights the model has now.
    :ivar collapsed: Whether training stopped early, because stronger attacks did not keep it from collapsing.
    """

    def __init__(self, losses: Iterable[float], figures: Comparison, held_out: np.ndarray, watch: Watch) -> None:
        super().__init__(losses)
        self.before = figures.before
        self.after = figures.after
        self.held_out = held_out
        self.checks = watch.checks
        self.kept_step = watch.kept_step
        self.collapsed = watch.has_given_up


@contextmanager
def quietly() -> Iterator[None]:
    """Leave out the warnings of the attacks and the judge. A figure that they speak against is void."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        yield


def _right(result: ThreatFigure) -> np.ndarray:
    return result.records["clean_correct"] / result.draws
