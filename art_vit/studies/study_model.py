"""A model as a study holds it: with the defences, or the members, that `save_pretrained` stored in its folder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from art_vit.defences import Defence
from art_vit.errors import UserError
from art_vit.estimators.base import has_own_predict
from art_vit.estimators.stored_defences import restored_defence
from art_vit.models import ModelLoadError, Pretrained
from art_vit.models.stored import StoredDefence
from art_vit.plurals import counted
from art_vit.studies import plug_ins


@dataclass
class StudyModel(Pretrained):
    """A saved ensemble has a `rule` and an empty module. Its `members` are the names of other models of the study.

    :param deployed: The estimator of an endpoint or an ONNX file that no module can stand for. That is then empty.
    """

    defences: list[Defence] = field(default_factory=list)
    members: list[str] = field(default_factory=list)
    rule: str = ""
    deployed: Any = None

    @property
    def has_gradients(self) -> bool:
        return self.deployed is None or not has_own_predict(self.deployed)

    @property
    def stored_defences(self) -> tuple[StoredDefence, ...]:
        return self.estimator.defences if self.estimator else ()


def study_model(loaded: Pretrained, keep_defences: bool, defence_classes: Sequence[str]) -> StudyModel:
    """`defence_classes` are references, and the only code of the user's that is imported for a folder."""
    model = StudyModel(**vars(loaded))
    if model.nb_classes == 1:  # A single score tells two classes apart.
        names = model.class_names
        model.nb_classes = 2
        model.class_names = [f"not {names[0]}", *names] if names and len(names) == 1 else names
    if model.estimator and not keep_defences:
        model.estimator = model.estimator.model_copy(update={"defences": ()})
    classes = [plug_ins.load(reference) for reference in defence_classes]
    try:
        model.defences = [restored_defence(stored, classes) for stored in model.stored_defences]
    except ModelLoadError as error:
        raise UserError(
            f'{error} In a study, the model\'s table takes defence_classes = ["FILE.py:CLASS"], or saved_defences = '
            "false for the weights alone."
        ) from error
    return _in_unit_range(model)


def _in_unit_range(model: StudyModel) -> StudyModel:
    stored = model.estimator
    if stored is None or stored.takes_plain_images:
        return model
    bounds = np.concatenate([np.array(each, float).ravel() for each in stored.clip_values or [np.nan]])
    if stored.defences or not stored.channels_first or bounds.size != 2 or not np.isfinite(bounds).all():
        raise UserError(
            f"A study's images are (C, H, W) in 0…1, but this model was saved with clip_values={stored.clip_values}, "
            f"channels_first={stored.channels_first} and {counted(len(stored.defences), 'defence')}. Save it for such "
            "images, or use `load_classifier` and `evaluate`."
        )
    low = bounds.min()
    span = np.ptp(bounds)
    mean = (np.array(model.mean) - low) / span
    std = np.array(model.std) / span
    unit = stored.model_copy(update={"clip_values": (0.0, 1.0)})
    return replace(model, mean=tuple(mean.tolist()), std=tuple(std.tolist()), estimator=unit)


def saved_defences(name: str, models: Mapping[str, StudyModel]) -> list[StoredDefence]:
    """Those of the model, or of all its members."""
    model = models[name]
    return [*model.stored_defences, *(each for member in model.members for each in saved_defences(member, models))]
