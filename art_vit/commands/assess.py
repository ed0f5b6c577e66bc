"""`art-vit assess`."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from art_vit.assessment import assess
from art_vit.commands.again import again
from art_vit.commands.model_options import ModelOptions
from art_vit.commands.run import INTERRUPTED, NOT_MET, SOME_CELLS_FAILED
from art_vit.data import Dataset
from art_vit.data.streams import ImageStream
from art_vit.errors import UserError
from art_vit.estimators import Ensemble, RemoteClassifier, VisionClassifier
from art_vit.estimators.inputs import real_classes
from art_vit.estimators.remote import RemoteError
from art_vit.estimators.views import Answers
from art_vit.evaluation.attackers import without_defences
from art_vit.evaluation.judging import commonest
from art_vit.evaluation.requirements import parse_requirements
from art_vit.plurals import counted
from art_vit.randomness import seeded
from art_vit.reports.assessment_page import verdict_of, write_assessment
from art_vit.reports.next_steps import Commands
from art_vit.studies.deployed import is_onnx
from art_vit.studies.spelling import parse_number
from art_vit.threats.access import CLEAN

_MODEL_LABELLED = (
    "The images are model-labelled: they have no labels, so the answer that the model gives with no attack counts as "
    "right."
)
_LABELLING_DRAWS = 3


def run_assess(
    options: ModelOptions, data: dict[str, Any], surrogates: list[str], given: Mapping[str, Any], **settings: Any
) -> int:
    """Return the exit status. `settings` are those of `assess`, and `given` is for `again`."""
    settings |= {"eps": parse_number(settings["eps"]), "require": parse_requirements(settings["require"])}
    out = settings["out"]
    kept = f"Finished work is kept in {settings['out']}. The next run with this folder does the rest."
    others = [options.local(name) for name in surrogates]
    try:
        model, images = options.opened(data, settings["max_calls"], others)
        _check_class_order(model, others)
        x, y = (
            (ImageStream(images, model), images.labels)
            if images.labels is not None
            else _labelled(model, images, settings)
        )
        result = assess(model, x, y, surrogates=others, class_names=model.class_names or images.class_names, **settings)
    except KeyboardInterrupt:
        print(f"\nStopped. {kept}", file=sys.stderr)
        return INTERRUPTED
    except RemoteError as error:
        raise OSError(f"{error} {kept}") from None
    if result.stopped == "dry_run":
        return 0
    result.warnings += [_MODEL_LABELLED] * (images.labels is None)
    if isinstance(model, RemoteClassifier):
        result.calls = model.calls
    is_trainable = isinstance(model, VisionClassifier) and not is_onnx(options.source)
    commands = Commands(again("assess", given), options.source if is_trainable else None)
    method = {"Data": f"{Path(data['source']).name}, as images of {' × '.join(map(str, model.input_shape))}"}
    if defences := getattr(model, "defences", None):
        method["Defences"] = ", ".join(map(repr, defences))
    page = write_assessment(result, out, options.name, commands=commands, method=method)
    spent = counted(result.passes, "pass") if result.calls is None else counted(result.calls, "call")
    print(result, f"\n{verdict_of(result, options.name, commands).headline} It took {spent}.", sep="\n")
    print(f"The verdict is in {page}")
    return NOT_MET if result.met is False else SOME_CELLS_FAILED * (not len(result.images))


def _check_class_order(model: Any, surrogates: list[VisionClassifier | Ensemble]) -> None:
    own = model.class_names or []
    if any((names := each.class_names or []) != own and sorted(names) == sorted(own) for each in surrogates):
        raise UserError(
            "A surrogate has the model's classes in another order, so its attacks would aim at the wrong classes. Give "
            "one whose classes are in the same order."
        )


def _labelled(model: Any, images: Dataset, settings: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Unlabelled images, with the model's own answers as their labels."""
    if any(each.figure == CLEAN for each in settings["require"]):
        raise UserError(
            "The images have no labels, so clean accuracy cannot be measured. Label them, or remove the requirement on "
            "`clean`."
        )
    chosen = np.random.default_rng(settings["seed"]).permutation(len(images))[: settings["max_images"]]
    x = ImageStream(images, model)[chosen]
    labeller = Answers(without_defences(model) if Answers(model).can_be_watched else model)
    with seeded(settings["seed"], "labels"):
        y = commonest(labeller.drawn_labels(x, _LABELLING_DRAWS, settings["batch_size"]))
    if not ((y >= 0) & (y < real_classes(model))).all():
        raise UserError("The images have no labels, and the model gives some of them none of its classes. Label them.")
    return x, y
