"""Reading a run folder, finished or not, back into the objects of `art_vit.evaluation`."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from art_vit.evaluation import Audit, Evaluation, Share, Transfer
from art_vit.evaluation.audits import ThreatModel
from art_vit.evaluation.ensembles import EnsembleOutcome
from art_vit.evaluation.intervals import share
from art_vit.evaluation.sanity import masking_warnings
from art_vit.evaluation.verdicts import record_warnings
from art_vit.studies.cells import Cell
from art_vit.studies.store import RunFolder, tasks_of


@dataclass
class CellResult:
    """`columns` has a row for each image that is done, and `facts` an entry for each shard that is."""

    cell: Cell
    columns: dict[str, np.ndarray]
    facts: list[dict[str, Any]]
    nb_planned: int
    nb_classes: int
    failure: str | None
    example_path: Path

    @property
    def nb_images(self) -> int:
        return len(self.columns.get("image", ()))

    @property
    def is_complete(self) -> bool:
        return self.nb_images == self.nb_planned

    @cached_property
    def value(self) -> Any:
        """By the cell's kind: a `Share`, `Evaluation`, `Transfer`, `Audit` or dict of `EnsembleOutcome`s."""
        return getattr(self, f"_{self.cell.kind}")() if self.facts else None

    def _clean(self) -> Share:
        return share(self.columns["clean_correct"] / self.cell.work["draws"])

    def _attack(self) -> Evaluation:
        work = self.cell.work
        result = Evaluation(self.columns, work["eps"], float(work["norm"]), work["draws"])
        result.warnings = record_warnings(result, self.nb_classes, work["eps"] if self.facts[0]["has_radius"] else None)
        return result

    def _transfer(self) -> Transfer:
        arrays: dict[str, Any] = {
            name: np.moveaxis(self.columns[name], 0, -1) for name in ("correct", "counted", "fooled")
        }
        return Transfer(**{name: self.facts[0][name] for name in ("names", "families", "attacks", "copied")}, **arrays)

    def _ensemble_attacks(self) -> dict[str, EnsembleOutcome]:
        names = ("members", "all_members", "majority", "consensus")
        return {
            attack: EnsembleOutcome(*(self.columns[name][:, position].T for name in names))
            for position, attack in enumerate(self.facts[0]["attacks"])
        }

    def _audit(self) -> Audit:
        work = self.cell.work
        threats = {name: ThreatModel({}, {}) for name in work["threat_models"]}
        for position, (threat, attack) in enumerate(self.facts[0]["attacks"]):
            records = {
                name: values[:, position] if values.ndim > 1 else values for name, values in self.columns.items()
            }
            threats[threat].selection[attack] = records.pop("selection")
            threats[threat].attacks[attack] = Evaluation(records, work["eps"], np.inf, work["draws"])
        worst = {name: threat.worst_case for name, threat in threats.items()}
        found = [text for each in worst.values() for text in record_warnings(each, self.nb_classes, work["eps"])]
        if "queries" in worst and "white_box" in worst:
            found += masking_warnings(worst["queries"], worst["white_box"])
        return Audit(threats, work["max_queries"], list(dict.fromkeys(found)))


@dataclass
class Run:
    """`manifest` is the content of `run.json`, and `results` has an entry for each cell of the study."""

    folder: Path
    manifest: dict[str, Any]
    results: list[CellResult]

    @property
    def failures(self) -> dict[str, str]:
        return {str(result.cell): result.failure for result in self.results if result.failure}

    @property
    def is_complete(self) -> bool:
        return all(result.is_complete for result in self.results)

    def select(self, kind: str, **names: str) -> list[CellResult]:
        """The cells of one kind that have results, optionally by `model`, `defence`, `strength` or `attack`."""
        wanted = {"kind": kind, **names}.items()
        return [r for r in self.results if r.facts and all(getattr(r.cell, key) == value for key, value in wanted)]


def load_run(path: str | Path) -> Run:
    """Needs neither the models nor the data, and works while the run is still going."""
    folder = RunFolder(path)
    manifest = folder.manifest()
    if manifest is None:
        raise ValueError(f"{path} holds no run.json. Give the folder that `art-vit run` wrote to.")
    sets = {name: {k: np.array(v) for k, v in images.items()} for name, images in manifest["image_sets"].items()}
    results = []
    for cell in (Cell(**described) for described in manifest["cells"]):
        tasks = tasks_of(cell, sets, manifest["study"]["shard_size"])
        shards = [folder.read_shard(task) for task in tasks if folder.shard_path(task).is_file()]
        columns = {
            name: np.concatenate([shard[0][name] for shard in shards]) for name in (shards[0][0] if shards else ())
        }
        facts, planned = [shard[1] for shard in shards], len(sets[cell.image_set]["indices"])
        example = folder.shard_path(tasks[0]).with_suffix(".example.npz")
        results.append(CellResult(cell, columns, facts, planned, manifest["nb_classes"], folder.failure(cell), example))
    return Run(folder.path, manifest, results)
