"""Loading a study's models and data, and building every cell once, so that a fault shows before any work."""

from dataclasses import dataclass
from typing import Any

from art_vit.data import Dataset, open_dataset
from art_vit.errors import UserError
from art_vit.evaluation.sampling import most_images
from art_vit.models import UnsupportedModelError
from art_vit.opening import plug_ins
from art_vit.opening.opened import OpenedModel, shared_class_names
from art_vit.studies.cells import check_size, plan_cells
from art_vit.studies.model_sources import fingerprint_of, load_models
from art_vit.studies.planning import Planner
from art_vit.studies.protocols import PROTOCOLS
from art_vit.studies.records import Cell
from art_vit.studies.schema import Study
from art_vit.studies.sections import Weights
from art_vit.studies.targets import Targets


@dataclass
class Materials:
    """`draft` has the study's cells, with defaults in place of the settings that are still to be measured.

    `searches` has the model, the defence and the cost in clean accuracy of each strength that must be searched for.
    `factories` has a hash of the weights and all the code of each model from a factory, which any edit changes.
    """

    study: Study
    models: dict[str, OpenedModel]
    sections: dict[str, Weights]
    fingerprints: dict[str, str]
    factories: dict[str, str]
    targets: Targets
    data: Dataset
    draft: list[Cell[Any]]
    searches: set[tuple[str, str, float]]

    @property
    def first(self) -> str:
        return next(iter(self.study.models))

    @property
    def nb_classes(self) -> int:
        return self.models[self.first].nb_classes


def validated(study: Study, device: str | None) -> Materials:
    """The study's models, data and cells. Its shards and batches are cut down to what fits into memory."""
    check_size(study)
    models, sections = load_models(study, [each for p in PROTOCOLS.values() for each in p.own_models(study)])
    fingerprints = {name: fingerprint_of(model, sections[name]) for name, model in models.items()}
    factories = {
        name: fingerprints[name] + plug_ins.stamp(section.factory)["code"]
        for name, section in sections.items()
        if section.factory
    }
    names = shared_class_names(models[name] for name in study.models)
    nb_classes = next(iter(models.values())).nb_classes
    data = open_dataset(
        study.data.source, split=study.data.split, labels=study.data.labels, class_names=names, nb_classes=nb_classes
    )
    targets = Targets(models, study.precision, device)
    planner = Planner(study, models)
    draft = plan_cells(planner)
    for cell in draft:
        try:
            PROTOCOLS[cell.kind].try_out(cell.work, targets, study)
        except (ValueError, TypeError, RuntimeError, FloatingPointError) as error:
            misfit = isinstance(error, UnsupportedModelError) and len(study.models) > 1
            cure = " In a study file, `models` limits a defence to the models that it lists." if misfit else ""
            raise UserError(f"{cell}: {error}{cure}") from error
    most = min(most_images(targets.estimator(cell.work["target"]).input_shape) for cell in draft)
    sizes = {"shard_size": min(study.shard_size, most), "batch_size": min(study.batch_size, most)}
    study = study.model_copy(update=sizes)
    return Materials(study, models, sections, fingerprints, factories, targets, data, draft, planner.searches)
