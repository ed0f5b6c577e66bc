"""Moved to art_vit.opening.opened."""

from collections.abc import Mapping

from art_vit.models.stored import StoredDefence
from art_vit.opening.opened import OpenedModel

StudyModel = OpenedModel


def saved_defences(name: str, models: Mapping[str, OpenedModel]) -> list[StoredDefence]:
    return list(models[name].stored_defences)
