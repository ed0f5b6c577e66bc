"""Loading a study's models and data, and building every cell once, so that a fault shows before any work."""

from dataclasses import dataclass

from art_vit.data import Dataset, open_dataset
from art_vit.estimators.ensemble import check_compatible
from art_vit.evaluation.ensembles import ensemble_attacks
from art_vit.models import Pretrained, UnsupportedModelError
from art_vit.studies.cells import Cell, Planner, check_size
from art_vit.studies.model_sources import load_models
from art_vit.studies.schema import Study
from art_vit.studies.targets import Targets


@dataclass
class Materials:
    """`draft` has the study's cells, with defaults in place of the settings that are still to be measured."""

    study: Study
    models: dict[str, Pretrained]
    fingerprints: dict[str, str]
    targets: Targets
    data: Dataset
    draft: list[Cell]

    @property
    def first(self) -> str:
        return next(iter(self.study.models))


def validated(study: Study, device: str | None) -> Materials:
    check_size(study)
    models, fingerprints = load_models(study)
    names = next((models[name].class_names for name in study.models if models[name].class_names), None)
    nb_classes = next(iter(models.values())).nb_classes
    data = open_dataset(study.data.source, split=study.data.split, class_names=names, nb_classes=nb_classes)
    targets, draft = Targets(models.__getitem__, study.precision, device), Planner(study, models).cells()
    for cell in draft:
        try:
            _build(cell, targets, study)
        except (ValueError, TypeError, RuntimeError) as error:
            misfit = isinstance(error, UnsupportedModelError) and len(study.models) > 1
            cure = " In a study file, `models` limits a defence to some of the models." * misfit
            raise ValueError(f"{cell}: {error}{cure}") from error
    return Materials(study, models, fingerprints, targets, data, draft)


def _build(cell: Cell, targets: Targets, study: Study) -> None:
    work = cell.work
    estimator = targets.estimator(work["target"])
    if work.get("norm", "inf") == "inf" and work.get("eps", 0) > 1:
        raise ValueError(
            f'Pixels run from 0 to 1, so this radius allows any image. Did you mean "{work["eps"]:g}/255"?'
        )
    if cell.kind == "attack":
        if cell.threat == "queries" and {"nb_gradients", "bpda"} & set(work):
            raise ValueError("`nb_gradients` and `bpda` are for attacks that use gradients.")
        if study.save == "png" and estimator.input_shape[0] not in (1, 3):
            raise ValueError('A PNG needs one or three channels. Use save = "exact".')
        targets.attack(work, study.batch_size)
    elif cell.kind == "transfer":
        check_compatible([targets.estimator(target) for target in [*work["models"].values(), *work["copies"].values()]])
    elif cell.kind == "ensemble_attacks":
        ensemble_attacks(estimator, **{key: work[key] for key in ("eps", "nb_gradients", "nb_draws", "weights")})
