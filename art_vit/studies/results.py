"""Reading a run folder, finished or not, back into the objects of `art_vit.evaluation`."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from art_vit.errors import UserError
from art_vit.runs.store import read_arrays
from art_vit.studies.protocols import PROTOCOLS
from art_vit.studies.records import Cell, Stored, WorkType
from art_vit.studies.store import RunFolder, tasks_of


@dataclass
class CellResult(Stored[WorkType]):
    """What the folder holds of one cell."""

    failure: str | None
    example_path: Path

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

    def select(self, kind: str, **names: str) -> list[CellResult[Any]]:
        """The cells of one kind that have results, optionally by `model`, `defence`, `strength` or `attack`."""
        wanted = {"kind": kind, **names}.items()
        return [r for r in self.results if r.facts and all(getattr(r.cell, key) == value for key, value in wanted)]


def load_run(path: str | Path) -> Run:
    """Needs neither the models nor the data, and works while the run is still going."""
    folder = RunFolder(path)
    manifest = folder.manifest()
    if manifest is None:
        raise UserError(f"{path} holds no run.json. Give the folder that `art-vit run` wrote to.")
    sizes = manifest["image_sets"], manifest["study"]["shard_size"], manifest["nb_classes"]
    return Run(folder.path, manifest, [read_cell(folder, Cell(**cell), *sizes) for cell in manifest["cells"]])


def read_cell(
    folder: RunFolder, cell: Cell[WorkType], image_sets: dict[str, Any], shard_size: int, nb_classes: int
) -> CellResult[WorkType]:
    tasks = tasks_of(cell, image_sets, shard_size)
    shards = [folder.read_shard(task) for task in tasks if folder.shard_path(task).is_file()]
    columns = {name: np.concatenate([shard[0][name] for shard in shards]) for name in (shards[0][0] if shards else ())}
    facts = [shard[1] for shard in shards]
    planned = sum(len(task.indices) for task in tasks)
    example = folder.shard_path(tasks[0]).with_suffix(".example.npz")
    return CellResult(cell, columns, facts, planned, nb_classes, folder.failure(cell), example)
