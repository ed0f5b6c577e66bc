"""Whether the models and the images are still those that a run folder's results describe."""

import hashlib
from typing import Any

import numpy as np

from art_vit.data import select_balanced
from art_vit.data.streams import ImageStream
from art_vit.errors import UserError
from art_vit.estimators.views import Answers
from art_vit.randomness import seeded
from art_vit.runs.identity import (
    behaves_as_recorded,
    nb_images_to_record,
    record_of,
    repeats_its_answers,
    weigh_alike,
    weight_sketch,
)
from art_vit.runs.store import digest, write_arrays
from art_vit.studies.model_sources import description_of
from art_vit.studies.records import plain_target
from art_vit.studies.results import read_cell
from art_vit.studies.store import RunFolder, cells_of
from art_vit.studies.validation import Materials

_NB_REPLAYED = 64
_NB_NAMED = 3
_IMAGES_MENDED = (
    "An image could not be read in an earlier start, and the data has changed since. The images were therefore chosen "
    "anew, and every figure is of the data as it is now."
)


class Changes:
    """Refuses a folder whose models or images have changed. Settles the `fingerprints` of those that have not."""

    def __init__(self, materials: Materials, folder: RunFolder, earlier: dict[str, Any], data: str) -> None:
        self._materials = materials
        self._folder = folder
        self._earlier = earlier
        self._data = data
        self._before = earlier.get("fingerprints", {"data": data, "models": {}})
        self._changed: list[str] = []
        self.notes: list[str] = []
        self.fingerprints: dict[str, str] = {}
        self._compare_images()
        if not self._changed:
            # An ensemble comes after its members.
            for name in materials.models:
                self._compare_model(name)
        if self._changed:
            raise UserError(
                f"Since the run in {folder.path} began, these have changed: {'; '.join(self._changed)}. Its results "
                "describe the old ones. Restore them, or choose another folder."
            )

    def _compare_images(self) -> None:
        data = self._materials.data
        before = self._before["data"]

        def digests() -> dict[str, str]:
            return {name: each[:16] for name, each in zip(data.names, data.digests(), strict=True)}

        if before == self._data:
            self._folder.remembered("images", before, digests)
        elif self._folder.met_unreadable_image(self._earlier):
            self.notes.append(_IMAGES_MENDED)
            self._folder.remembered("images", self._data, digests)
        else:
            old = self._folder.recalled("images", before)
            new = digests()
            names = [name for name in old | new if old.get(name) != new.get(name)] if old else []
            listed = ", ".join(names[:_NB_NAMED])
            if len(names) > _NB_NAMED:
                listed += f" and {len(names) - _NB_NAMED:,} more"
            self._changed.append(f"the images or their labels ({listed})" if names else "the images or their labels")

    def _compare_model(self, name: str) -> None:
        model = self._materials.models[name]
        before = self._before["models"].get(name)
        if model.members:
            members = [self.fingerprints[member] for member in model.members]
            self.fingerprints[name] = _hashed(digest(members, model.rule, model.input_shape))
            is_same = before in (None, self.fingerprints[name])
        else:
            is_observed = before is None or self._folder.probe_path(before).is_file()
            self.fingerprints[name] = self._recognised(name, before)
            is_same = before in (None, self.fingerprints[name])
            if not is_observed and not is_same and self._may_have_been_misread(name):
                self.notes.append(
                    f"{name} is not the model that an earlier art-vit loaded for this folder, because that version "
                    "misread some image processors. Its results were computed again."
                )
                return
        if not is_same:
            self._changed.append(f"the weights, preprocessing or factory of {name}")

    def _recognised(self, name: str, before: str | None) -> str:
        """The fingerprint of a recorded model that behaves like this one, or else a new one."""
        materials = self._materials
        folder = self._folder
        estimator = materials.targets.plain(name)
        section = materials.sections[name]
        own = materials.fingerprints[name]
        # A checkpoint's weights are the same to the bit everywhere. What a factory computes is not.
        said = description_of(materials.models[name], section)
        description = digest(said, None if section.factory else own)
        accepted = [description]
        if section.is_onnx_file:
            # The second release hashed its own conversion of the file, so only the answers can vouch for its records.
            description = digest(said, own, "onnx")
            accepted = [description, digest(said, before)]
        weights = weight_sketch(materials.models[name].module) if section.factory else np.zeros((0, 2))
        records = (found for each in accepted for found in folder.probe_records(each, first=before))
        for fingerprint, record in records:
            if weigh_alike(record["weights"], weights) and behaves_as_recorded(estimator, record):
                return fingerprint
        if before == own and not folder.probe_path(own).is_file() and not self._repeats_its_stored_answers(name):
            return _hashed(own)  # With no record, so that the next start is refused too.
        while folder.probe_path(own).is_file():
            own = _hashed(own)
        labels = materials.data.labels
        indices = select_balanced(np.zeros(len(materials.data)) if labels is None else labels, _NB_REPLAYED, 0)
        x = ImageStream(materials.data, estimator)[np.resize(indices, nb_images_to_record(estimator))]
        record = {"description": np.array(description), "weights": weights, **record_of(estimator, x)}
        write_arrays(folder.probe_path(own), record)
        return own

    def _repeats_its_stored_answers(self, name: str) -> bool:
        """For a folder of the first release, which has no probes: the results on clean images stand in for them."""
        plain = self._materials.targets.plain(name)
        cells = (cell for cell in cells_of(self._earlier) if cell.work["target"] == plain_target(name))
        results = (read_cell(self._folder, cell, self._earlier) for cell in cells if cell.kind in ("clean", "attack"))
        stored = next((result for result in results if result.facts), None)
        if stored is None or self._before["data"] != self._data:
            return True
        rows = {key: values[:_NB_REPLAYED] for key, values in stored.columns.items()}
        with seeded(0, "probes"):
            x = ImageStream(self._materials.data, plain)[rows["image"]]
            answers = Answers(plain).labels(x, self._materials.study.batch_size)
        is_random = stored.facts[0]["is_random"] or not plain.is_deterministic
        return repeats_its_answers(answers, rows["label"], rows["clean_correct"] / stored.cell.work["draws"], is_random)

    def _may_have_been_misread(self, name: str) -> bool:
        config = self._materials.models[name].config
        section = self._materials.sections[name]
        is_of_transformers = config is None or "layer_norm_eps" in config
        return is_of_transformers and not (section.factory or section.weights)


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
