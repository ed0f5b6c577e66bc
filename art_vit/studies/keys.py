"""The key of each cell, which decides whether a stored result still stands."""

from dataclasses import replace
from typing import Any

from art_vit.studies.protocols import PROTOCOLS
from art_vit.studies.records import Cell, digest, without_paths
from art_vit.studies.results import read_cell
from art_vit.studies.store import RunFolder
from art_vit.studies.validation import Materials


def keyed(cell: Cell[Any], materials: Materials, data: str, folder: RunFolder, image_sets: dict[str, Any]) -> Cell[Any]:
    """The cell under its own key, or under an earlier revision's if today's code would give that result again.

    :param data: The data's fingerprint.
    """
    study = materials.study
    protocol = PROTOCOLS[cell.kind]
    work, save = protocol.key_parts(cell.work, materials.targets, study)
    weights = [materials.fingerprints[name] for name in protocol.model_names(cell.work)]
    parts = cell.kind, without_paths(work), weights, data, [study.seed, study.batch_size, study.precision, save]

    def at(revision: int) -> Cell[Any]:
        return replace(cell, revision=revision, key=digest(*parts, *[revision] * bool(revision)))

    if not folder.cell_path(at(cell.revision)).is_dir():
        for earlier in map(at, reversed(range(cell.revision))):
            result = read_cell(folder, earlier, image_sets, study.shard_size, materials.nb_classes)
            if result.is_complete and not result.is_outdated and not protocol.was_misjudged(result, materials.targets):
                return earlier
    return at(cell.revision)
