"""Running a study: whatever its folder does not hold yet."""

import functools
import itertools
import logging
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from art_vit.checks import check_count, import_extra
from art_vit.data import DataError
from art_vit.data.streams import ImageStream
from art_vit.progress import progress
from art_vit.studies.cells import plan_cells
from art_vit.studies.environment import hardware, versions
from art_vit.studies.keys import keyed
from art_vit.studies.planning import Planner
from art_vit.studies.preparation import Preparation
from art_vit.studies.protocols import PROTOCOLS
from art_vit.studies.records import Outcome, Task
from art_vit.studies.results import Run, load_run
from art_vit.studies.store import RunFolder, tasks_of
from art_vit.studies.study_file import StudyLike, load_study
from art_vit.studies.validation import Materials, validated
from art_vit.studies.worker import Worker

log = logging.getLogger("art_vit")


def run_study(
    study: StudyLike,
    out: str | Path,
    *,
    device: str | None = None,
    ray: bool = False,
    ray_address: str | None = None,
    workers: int | None = None,
    verbose: bool = True,
) -> Run:
    """Compute what `out` lacks of a study file or dict. A cell that fails is listed in the result's `failures`.

    :param ray: Start Ray on this machine, on loopback only. `ray_address` joins a cluster instead.
    :param workers: Ray's workers. By default one for each GPU, or with no GPU, one for each machine.
    """
    study, folder = load_study(study), RunFolder(out)
    on_ray = ray or ray_address is not None
    if on_ray:
        import_extra("ray", "ray")
    if workers is not None:
        check_count("workers", workers)
        if not on_ray:
            raise ValueError("`workers` counts Ray's workers. Add --ray or --ray-address.")
    folder.check_usable()
    materials = validated(study, device)
    with folder.locked():
        tasks = _pending_tasks(materials, folder)
        with progress(total=len(tasks), title="Shards", unit="shard", verbose=verbose and bool(tasks)) as bar:
            ledger = _Ledger(materials, folder, bar)
            remote = [task for task in tasks if on_ray and not _runs_here(task)]
            if remote:
                from art_vit.studies.ray_pool import compute_on_ray

                with closing(compute_on_ray(materials, ledger.loaded(remote), ray_address, workers, device)) as done:
                    for task, outcome in done:
                        ledger.record(task, outcome)
            worker = Worker(materials.targets, study.seed, study.batch_size, study.save)
            for task, x in ledger.loaded(t for t in tasks if not on_ray or _runs_here(t)):
                ledger.record(task, worker.compute(task, x))
        return load_run(folder.path)


def _pending_tasks(materials: Materials, folder: RunFolder) -> list[Task]:
    """Settle the images and the cells, write them down, and list the shards that are missing."""
    study, earlier = materials.study, folder.manifest() or {}
    fingerprints: dict[str, Any] = {"data": materials.data.fingerprint(), "models": materials.fingerprints}
    _refuse_changes(earlier.get("fingerprints", fingerprints), fingerprints, folder)
    preparation = Preparation(materials, folder, fingerprints["data"])
    planner = Planner(study, materials.models, preparation)
    cells = [
        keyed(cell, materials, fingerprints["data"], folder, preparation.image_sets) for cell in plan_cells(planner)
    ]
    own_images = functools.cache(lambda: materials.data.fingerprint(with_labels=False))
    notes = [note for cell in cells for note in PROTOCOLS[cell.kind].notes(cell.work, materials.targets, own_images)]
    first = materials.targets.plain(materials.first)
    session = {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": versions(),
        "hardware": hardware(first.device),
    }
    folder.write_manifest(
        {
            "study": study.model_dump(mode="json"),
            "fingerprints": fingerprints,
            "starts": [*earlier.get("starts", []), session],
            "nb_classes": first.nb_classes,
            "class_names": materials.data.class_names or first.class_names,
            "labelled_by": materials.first if materials.data.labels is None else None,
            "notes": list(dict.fromkeys([*preparation.notes, *planner.notes, *notes])),
            "cells": [asdict(cell) for cell in cells],
            "image_sets": preparation.image_sets,
        }
    )
    distinct = {cell.key: cell for cell in cells}.values()
    tasks = [task for cell in distinct for task in tasks_of(cell, preparation.image_sets, study.shard_size)]
    pending = [task for task in tasks if not folder.shard_path(task).is_file()]
    for cell in distinct:
        folder.clear_failure(cell)
    log.info(f"{len(cells)} cells in {len(tasks)} shards, of which {len(tasks) - len(pending)} are done already")
    return sorted(pending, key=_turn)


def _runs_here(task: Task) -> bool:
    return PROTOCOLS[task.cell.kind].runs_here(task.cell.work)


def _turn(task: Task) -> tuple[Any, ...]:
    """All cells take a shard in turn, so its images are decoded once and a partial run compares like with like.

    Substitutes come last, each with all its shards, so that each is trained once.
    """
    return task.cell.key if _runs_here(task) else "", PROTOCOLS[task.cell.kind].image_set != "clean", task.number


def _refuse_changes(earlier: dict[str, Any], now: dict[str, Any], folder: RunFolder) -> None:
    changed = ["the images or their labels"] if earlier["data"] != now["data"] else []
    for name, fingerprint in now["models"].items():
        if earlier["models"].get(name, fingerprint) != fingerprint:
            changed.append(f"the weights, preprocessing or factory of {name}")
    if changed:
        raise ValueError(
            f"Since the run in {folder.path} began, these have changed: {'; '.join(changed)}. Its results describe "
            "the old ones. Restore them, or choose another folder."
        )


class _Ledger:
    """Reads each task's images, and writes its outcome. After a failure, the rest of that cell is passed over."""

    def __init__(self, materials: Materials, folder: RunFolder, bar: Any) -> None:
        self._materials, self._folder, self._bar = materials, folder, bar
        self._failed: set[str] = set()

    def loaded(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, np.ndarray]]:
        for _, same_images in itertools.groupby(tasks, _turn):
            geometry, x = None, np.empty(0)
            for task in same_images:
                if task.cell.key in self._failed:
                    self._bar.update()
                    continue
                estimator = self._materials.targets.estimator(task.cell.work["target"])
                wanted = estimator.input_shape, estimator.crop_pct, estimator.interpolation
                try:
                    if wanted != geometry:
                        x, geometry = ImageStream(self._materials.data, estimator)[task.indices], wanted
                except DataError as error:
                    self.record(task, Outcome.failure(error))
                else:
                    yield task, x

    def record(self, task: Task, outcome: Outcome) -> None:
        try:
            if outcome.error is None:
                names = [self._materials.data.names[index] for index in task.indices]
                self._folder.write_shard(task, outcome, names, self._materials.study.save)
            else:
                self._failed.add(task.cell.key)
                self._folder.write_failure(task.cell, outcome.error)
        except OSError as error:
            raise OSError(
                f"Cannot write to {self._folder.path}: {error}. Finished shards are kept. Mend that, and run the same "
                "command again."
            ) from error
        self._bar.update()
