"""Reading a run folder, finished or not, back into the objects of `art_vit.evaluation`."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from art_vit.errors import UserError
from art_vit.evaluation.worst_case import columns_of
from art_vit.runs.store import read_arrays
from art_vit.studies.protocols import PROTOCOLS
from art_vit.studies.protocols.attack_work import is_untargeted
from art_vit.studies.records import Cell, Stored, WorkType
from art_vit.studies.store import RunFolder, cells_of, tasks_of
from art_vit.threats.access import PROVED

T = TypeVar("T")
# The attacks that each threat model's worst case is ranked with.
_GROUPS = {"labels": "queries", "queries": "queries", "surrogate": "surrogate", "public_weights": "weights"}
_GROUPS |= {"white_box": "gradients"}


def grouped(items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


@dataclass
class CellResult(Stored[WorkType]):
    """What the folder holds of one cell, or with `parts`, the mean of those cells over their seeds."""

    failure: str | None
    example_path: Path
    parts: list["CellResult[WorkType]"] = field(default_factory=list, kw_only=True, repr=False)

    @property
    def by_seed(self) -> dict[int | None, "CellResult[WorkType]"]:
        return {each.cell.seed: each for each in self.parts or [self]}

    @cached_property
    def value(self) -> Any:
        """By the cell's kind: a `Share`, `Evaluation`, `Transfer`, `Audit` or dict of `EnsembleOutcome`s."""
        return PROTOCOLS[self.cell.kind].read(self) if self.facts else None

    @property
    def example(self) -> dict[str, np.ndarray] | None:
        """The picture for the report, or None where its file is missing or damaged."""
        return read_arrays(self.example_path)

    @cached_property
    def is_outdated(self) -> bool:
        """Whether it was computed by an attack or a judge that has been corrected since."""
        cell = self.cell
        return bool(cell.key and self.facts) and cell.revision < PROTOCOLS[cell.kind].revision(cell.work)


def _mean_over_seeds(results: list[CellResult[Any]]) -> CellResult[Any]:
    """In a partial run, only the seeds count that have done the same images as the one that is furthest."""
    furthest = max(results, key=lambda result: result.nb_images)
    if not furthest.facts:
        return replace(furthest, cell=replace(furthest.cell, seed=None))
    protocol = PROTOCOLS[furthest.cell.kind]
    parts = [each for each in results if np.array_equal(each.columns.get("image", ()), furthest.columns["image"])]
    # The other columns are those of one seed. A void one goes first, so that the mean is void too.
    base = min(parts, key=lambda each: not protocol.void_reasons(each.value))
    means = {
        name: np.mean([each.columns[name] for each in parts if name in each.columns], axis=0)
        for name in base.columns
        if name.endswith(protocol.averaged)
    }
    return replace(base, cell=replace(base.cell, seed=None), columns=base.columns | means, parts=parts)


@dataclass
class _WorstCaseResult(CellResult[Any]):
    """One threat model of a `worst_case` cell, in the form of an attack's result."""

    whole: CellResult[Any]
    threat: str

    @classmethod
    def all_of(cls, whole: CellResult[Any]) -> list[CellResult[Any]]:
        threats = list(whole.value.threat_models) if whole.facts else whole.cell.work["threat_models"] or ["queries"]
        threats = [name for name in threats if name != PROVED]
        parts = [cls.all_of(part) for part in whole.parts]
        found: list[CellResult[Any]] = []
        for threat in threats:
            work = {**whole.cell.work, "attack": "the worst case", "options": {}}
            if _GROUPS[threat] == "queries":
                work["options"] = {"max_queries": work["max_queries"]}
            name = f"{whole.cell.attack} ({threat})"
            cell = replace(whole.cell, kind="attack", work=work, attack=name, threat=_GROUPS[threat])
            own = {"needs": [threat], "is_aware": True, "has_radius": True, "warnings": []}
            columns = columns_of(f"{threat} ", whole.columns)
            columns |= {key: whole.columns[key] for key in ("image", "name") if whole.facts}
            facts = [each | own for each in whole.facts]
            # The picture shows the first threat model's example.
            picture = whole.example_path if threat == threats[0] else whole.example_path.with_name("none")
            found.append(cls(cell, columns, facts, whole.nb_planned, whole.nb_classes, None, picture, whole, threat))
            found[-1].parts = [each for part in parts for each in part if each.cell.attack == name]
        return found

    @cached_property
    def value(self) -> Any:
        return self.whole.value[self.threat].worst_case if self.facts else None

    @cached_property
    def is_outdated(self) -> bool:
        return self.whole.is_outdated


@dataclass
class Run:
    """`manifest` is the content of `run.json`, and `results` has an entry for each cell of the study."""

    folder: Path
    manifest: dict[str, Any]
    results: list[CellResult[Any]]

    @property
    def failures(self) -> dict[str, str]:
        return {str(result.cell): result.failure for result in self.results if result.failure}

    @property
    def is_complete(self) -> bool:
        return all(result.is_complete for result in self.results)

    @property
    def seeds(self) -> list[int | None]:
        return list(dict.fromkeys(result.cell.seed for result in self.results)) or [None]

    def at_seed(self, seed: int | None) -> "Run":
        return replace(self, results=[result for result in self.results if result.cell.seed == seed])

    @cached_property
    def mean(self) -> "Run":
        """The run with one result for each measurement, in which each image's outcome is its mean over the seeds."""
        if self.seeds == [None]:
            return self
        repeated = grouped(self.results, lambda result: result.cell.measurement)
        return replace(self, results=list(map(_mean_over_seeds, repeated.values())))

    @cached_property
    def attacks(self) -> list[CellResult[Any]]:
        """The attacks' cells, done or not. The attack "audit" has an entry for each threat model's worst case."""
        worst = [_WorstCaseResult.all_of(result) for result in self.results if result.cell.kind == "worst_case"]
        return [result for result in self.results if result.cell.kind == "attack"] + list(chain(*worst))

    @cached_property
    def comparable(self) -> dict[tuple[Any, ...], list[CellResult[Any]]]:
        """The finished attacks that make up one worst case, by their subject, radius and seed."""
        results = [each for result in self.results if is_untargeted(result.cell) for each in result.by_seed.values()]
        finished = [each for each in results if each.facts and each.is_complete]
        return grouped(finished, lambda each: (each.cell.subject, each.cell.radius, each.cell.seed))

    def select(self, kind: str, **names: str | int) -> list[CellResult[Any]]:
        """The cells of one kind that have results, optionally by `model`, `defence`, `strength`, `attack`, `seed`."""
        results = self.attacks if kind == "attack" else self.results
        wanted = {"kind": kind, **names}.items()
        return [r for r in results if r.facts and all(getattr(r.cell, key) == value for key, value in wanted)]


def load_run(path: str | Path) -> Run:
    """Needs neither the models nor the data, and works while the run is still going."""
    folder = RunFolder(path)
    manifest = folder.manifest()
    if manifest is None:
        raise UserError(f"{path} holds no run.json. Give the folder that `art-vit run` wrote to.")
    return Run(folder.path, manifest, [read_cell(folder, cell, manifest) for cell in cells_of(manifest)])


def read_cell(folder: RunFolder, cell: Cell[WorkType], manifest: dict[str, Any]) -> CellResult[WorkType]:
    tasks = tasks_of(cell, manifest)
    shards = [folder.read_shard(task) for task in tasks if folder.is_done(task)]
    # A black box that shows its randomness in only some shards meets further attacks there.
    names = [name for name in (shards[0][0] if shards else ()) if all(name in shard[0] for shard in shards)]
    place = {index: place for place, index in enumerate(manifest["image_sets"]["attacked"]["indices"])}
    images = [index for shard in shards for index in shard[0]["image"].tolist()]
    is_reordered = PROTOCOLS[cell.kind].image_set == "assessed"
    order = np.argsort([place[index] for index in images]) if is_reordered else slice(None)
    columns = {name: np.concatenate([shard[0][name] for shard in shards])[order] for name in names}
    facts = [shard[1] for shard in shards]
    planned = sum(len(task.indices) for task in tasks)
    example = folder.shard_path(tasks[0]).with_suffix(".example.npz")
    return CellResult(cell, columns, facts, planned, manifest["nb_classes"], folder.failure(cell), example)
