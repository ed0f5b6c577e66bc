"""What a protocol must say."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from art_vit.errors import UserError
from art_vit.evaluation import Share
from art_vit.evaluation.faults import FAULT_COLUMNS
from art_vit.evaluation.revisions import JUDGE_REVISION
from art_vit.runs.costs import Rates
from art_vit.runs.store import digest
from art_vit.studies.planning import Planner, made_change
from art_vit.studies.records import Cell, Outcome, Stored, Target, Task, WorkType, without_paths
from art_vit.studies.sections import Section, Settings, Weights
from art_vit.studies.targets import Targets
from art_vit.threats import Ball, Change, Constraint, Sticker
from art_vit.threats.changes import GREY_LEVELS

SectionType = TypeVar("SectionType", bound=Section)


@dataclass
class Shard:
    """A task with its images. `seed` is the shard's own, and `study_seed` is the study's, or one of its `seeds`.

    `kept` lasts for as long as the worker does.
    """

    task: Task
    x: np.ndarray
    seed: int
    batch_size: int
    targets: Targets
    study_seed: int
    save: str
    kept: dict[str, Any]


class Price(NamedTuple):
    """The most that one image of a cell takes."""

    queries: float
    gradients: float
    seconds: float


class Pricing(NamedTuple):
    targets: Targets
    rates: Callable[[Target], Rates]
    nb_images: int
    batch_size: int

    def passes(self, target: Target, draws: int) -> int:
        return 1 if self.targets.estimator(target).is_deterministic else draws

    def of(self, target: Target, *, queries: float = 0, gradients: float = 0, verdicts: float = 0) -> Price:
        seconds = self.rates(target).seconds(queries=queries, gradients=gradients, verdicts=verdicts)
        return Price(queries, gradients, seconds)


class Protocol(ABC, Generic[SectionType, WorkType]):
    """One kind of cell. A subclass registers itself under its `kind`.

    :cvar key: The study file's key, which takes one `section` or a list of them.
    :cvar order: Protocols are planned, and shown, in this order.
    :cvar image_set: `"attacked"`, `"assessed"` for the same in the order of `assess`, or `"clean"` for
        the images that were chosen without regard to the answers.
    :cvar averaged: How the names of those columns end that are averaged over the study's `seeds`.
    """

    kind: ClassVar[str]
    key: ClassVar[str] = ""
    section: ClassVar[type[Section]] = Section
    order: ClassVar[int] = 100
    image_set: ClassVar[str] = "attacked"
    averaged: ClassVar[tuple[str, ...]] = ("held", "clean_correct")

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        protocols = sorted([*PROTOCOLS.values(), cls()], key=lambda protocol: protocol.order)
        PROTOCOLS.clear()
        PROTOCOLS.update({protocol.kind: protocol for protocol in protocols})

    def sections(self, study: Settings) -> list[SectionType]:
        return getattr(study, self.key, [])

    def check(self, section: SectionType, study: Settings) -> None:
        """Raise `ValueError` where the section does not fit the rest of the study."""

    def own_models(self, study: Settings) -> list[Weights]:
        """Models that the sections bring, to be loaded under `substitute_name` with the study's number of classes."""
        return []

    def count(self, study: Settings) -> int:
        """The cells that `plan` will give, told before any model is loaded."""
        return len(self.sections(study))

    @abstractmethod
    def plan(self, planner: Planner) -> Iterator[Cell[Any]]: ...

    def try_out(self, work: WorkType, targets: Targets, study: Settings) -> None:
        """Build what the cell needs, so that a fault shows before any work."""
        targets.estimator(work["target"])

    def model_names(self, work: WorkType) -> list[str]:
        """The models whose weights decide the result."""
        return members_of(work["target"])

    def key_parts(self, work: WorkType, targets: Targets, study: Settings) -> tuple[Mapping[str, Any], str | None]:
        """The work as it enters the cell's key, and how its examples are saved."""
        return work, None

    def notes(self, work: WorkType, targets: Targets, own_images: Callable[[], str]) -> list[str]:
        """Warnings that are known before any work. `own_images` gives the fingerprint of the study's images."""
        return []

    def runs_here(self, work: WorkType) -> bool:
        """Whether the cell reads files that only the machine that runs the command is known to have."""
        return False

    @abstractmethod
    def compute(self, work: WorkType, shard: Shard) -> Outcome: ...

    @abstractmethod
    def read(self, stored: Stored[WorkType]) -> Any:
        """The result of the shards that are done."""

    def void_reasons(self, value: Any) -> list[str]:
        """Why some or all of a result's figures are void."""
        return []

    def figures(self, value: Any) -> dict[str, Share]:
        """What the report lists of a result, for a protocol that has no table of its own there."""
        return {}

    def price(self, work: WorkType, pricing: Pricing) -> Price | None:
        """None where it cannot be told beforehand."""
        return None

    def search_seconds(self, study: Settings, rates: Callable[[Target], Rates]) -> float:
        """What planning spends on measurements of its own."""
        return 0.0

    def revision(self, work: WorkType) -> int:
        return JUDGE_REVISION


PROTOCOLS: dict[str, Protocol[Any, Any]] = {}


def members_of(*targets: Target) -> list[str]:
    return [member["model"] for target in targets for member in target["members"]]


def seed_role(work: Mapping[str, Any]) -> str:
    """The work without its paths and its plug-ins' code, so that moving or editing a file changes no draw."""
    return digest(without_paths({key: value for key, value in work.items() if key != "substitute"}, keep_code=False))


@dataclass
class _DescribedChange(Change):
    """A user's change as a run folder tells of it, so that reading the folder runs none of their code."""

    label: str
    description: str

    def __str__(self) -> str:
        return self.label

    def describe(self) -> str:
        return self.description

    def project(self, x: np.ndarray, x_adv: np.ndarray) -> np.ndarray:
        raise UserError(f"The run folder only describes {self.label}. Judge examples with the class itself.")


def stored_change(work: Mapping[str, Any]) -> Change:
    if "change" in work:
        return _DescribedChange(work["change"]["label"], work["change"]["description"])
    return Sticker(work["sticker"]) if "sticker" in work else Ball(work["eps"], work.get("norm", "inf"))


def built_change(work: Mapping[str, Any], targets: Targets) -> Change:
    """The change that the cell is computed under. One that allows any image is refused."""
    if "change" in work:
        return made_change(targets.plug_in(work["change"]["plug_in"]["reference"]), work["change"]["options"])
    Constraint.of(targets.estimator(work["target"]), stored_change(work)).check_for_verdict()
    return stored_change(work)


def check_has_radius(study: Settings, key: str, eps: float | None) -> None:
    if study.change is not None:
        raise UserError(f"`{key}` works inside a radius, so it cannot go with the study's `change`.")
    if study.sticker and eps is None:
        raise UserError(f"`{key}` works inside a radius, and not with the study's `sticker`. Give it an `eps`.")


def as_saved(x: np.ndarray, save: str) -> np.ndarray:
    """The clean image is saved wherever it stands in for the example, so for a PNG it must fit in 8 bits too."""
    return (x * GREY_LEVELS).round() / np.float32(GREY_LEVELS) if save == "png" else x


def stacked_faults(found: Iterable[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """The checks' findings for several attacks, as columns (image, attack)."""
    found = list(found)
    return {column: np.stack([each[column] for each in found], 1) for column in FAULT_COLUMNS}


def faults_at(stored: Stored[Any], position: int) -> dict[str, np.ndarray]:
    """Empty for a cell that was computed before there were checks."""
    return {column: stored.columns[column][:, position] for column in FAULT_COLUMNS if column in stored.columns}
