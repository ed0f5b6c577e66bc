"""`save_pretrained`: writing a classifier's folder, and checking it before it takes its place."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from art.preprocessing.standardisation_mean_std import StandardisationMeanStd, StandardisationMeanStdPyTorch
from pydantic import ValidationError
from torch import Tensor

from art_vit.data.images import geometry_of
from art_vit.errors import UserError, first_problem
from art_vit.estimators.base import TensorClassifier
from art_vit.estimators.defended_model import DefendedModel
from art_vit.estimators.precision import full_precision
from art_vit.estimators.preprocessing import Normalise
from art_vit.estimators.scores import check_scores, relative_gap
from art_vit.estimators.stored_defences import classes_in, stored_defence
from art_vit.estimators.trial import any_images
from art_vit.models import Pretrained, load_pretrained
from art_vit.models.architecture import library_of, timm_config
from art_vit.models.folders import CONFIG, replacing_model, write_json
from art_vit.models.loading import described_as, stored_in
from art_vit.models.stored import (
    FORMAT,
    KEY,
    EstimatorSettings,
    Loss,
    StoredClassifier,
    StoredDefence,
    StoredEnsemble,
    member_folder,
)
from art_vit.portable.twin import uncompiled
from art_vit.randomness import seeded

NORMALISERS = (Normalise, StandardisationMeanStd, StandardisationMeanStdPyTorch)
_NB_PROBES = 4
# Of the largest logit. A ViT of transformers comes back as timm's, which rounds in another way.
_TOLERANCE = 1e-4


def _bare(classifier: TensorClassifier) -> TensorClassifier:
    """The weights and the normalisation alone, in float32."""
    off = {"preprocessing_defences": None, "postprocessing_defences": None, "compile": False, "cuda_graphs": False}
    return classifier.with_defences(None, precision="float32", **off)


def save_classifier(
    classifier: TensorClassifier, folder: Path, own_module: bool, wrapper: StoredDefence | None = None
) -> None:
    """:param wrapper: The classifier around this one, which is stored as its last defence."""
    if (folder / CONFIG).exists() and not _describes_a_model(folder / CONFIG):
        raise FileExistsError(
            f"{folder / CONFIG} does not belong to a model, and would be overwritten. Choose another folder."
        )
    # Building a model draws its first weights, which must not move the user's generators.
    with replacing_model(folder) as new, seeded(0, "saving"):
        try:
            _write(classifier, new, own_module)
        except ValidationError as error:
            raise UserError(f"The classifier cannot be saved. {first_problem(error)}") from error
        if wrapper is not None:
            config = json.loads((new / CONFIG).read_bytes())
            config[KEY]["estimator"]["defences"].append(wrapper.model_dump())
            write_json(new / CONFIG, config)


def _describes_a_model(path: Path) -> bool:
    try:
        return bool({"architecture", "model_type", KEY} & set(json.loads(path.read_bytes())))
    except (ValueError, TypeError):
        return False


def _write(classifier: TensorClassifier, folder: Path, own_module: bool) -> None:
    classifier.check_shippable()
    if isinstance(classifier.model, DefendedModel):
        _write_one(classifier, folder, own_module)
        return
    if not hasattr(classifier, "rule"):
        raise UserError(f"A {type(classifier).__name__} cannot be saved as a member. Save it by itself.")
    members = classifier.model.estimators
    for index, member in enumerate(members):
        (folder / member_folder(index)).mkdir()
        _write(member, folder / member_folder(index), own_module)
    ensemble = {"format": FORMAT, "kind": "ensemble", "rule": classifier.model.rule, "nb_members": len(members)}
    write_json(folder / CONFIG, {KEY: StoredEnsemble.model_validate(ensemble | _images_of(classifier)).model_dump()})


def _write_one(classifier: TensorClassifier, folder: Path, own_module: bool) -> None:
    described = _described(classifier)
    described.stored(own_module)  # Wrong settings are not the architecture's fault.
    library = None if own_module else library_of(described.module)
    if library is None:
        described.write(folder, own_module=True)
        stored = stored_in(folder)
        assert isinstance(stored, StoredClassifier)
        loaded = described_as(described.module, stored)
    else:
        try:
            config = timm_config(described.module) if library == "timm" else None
            replace(described, config=config).write(folder, own_module=False)
            loaded = load_pretrained(folder)
            bare = _bare(classifier)
            if not _same(bare.logits, _opened(loaded, classifier, defences=None).logits, any_images(bare, _NB_PROBES)):
                raise UserError("Built again from its settings, it gives other logits.")
        except (ValueError, TypeError, AttributeError, RuntimeError) as error:
            reason = str(error).replace(str(folder), "The copy")
            raise UserError(
                f"Nothing was saved, since {library} cannot rebuild this {type(described.module).__name__}. Save it "
                f"with `own_module=True`, and load it with `from_pretrained(folder, model=module)`. {reason:.300}"
            ) from error
    _check_defences(classifier, loaded)


def estimator_settings(classifier: TensorClassifier) -> EstimatorSettings:
    if not isinstance(classifier.model, DefendedModel):  # One with a proof.
        inner = estimator_settings(classifier.estimator)
        return inner.model_copy(update={"defences": (*inner.defences, classifier.stored())})
    loss = type(classifier.loss).__name__
    bounds = classifier.clip_values
    settings = {
        "clip_values": None if bounds is None else np.asarray(bounds).tolist(),
        "channels_first": classifier.channels_first,
        "loss": loss if loss in get_args(Loss) else "CrossEntropyLoss",
        "defences": [stored_defence(defence) for defence in classifier.defences],
    }
    return EstimatorSettings.model_validate(settings)


def _described(classifier: TensorClassifier) -> Pretrained:
    module = uncompiled(classifier.model.plain)
    mean, std = _normalisation(classifier)
    width = _output_width(classifier)
    settings = estimator_settings(classifier)
    return Pretrained(module, nb_classes=width, mean=mean, std=std, estimator=settings, **_images_of(classifier))


def _images_of(classifier: TensorClassifier) -> dict[str, Any]:
    return {
        "input_shape": tuple(map(int, classifier.input_shape)),
        **geometry_of(classifier)._asdict(),
        "class_names": None if classifier.class_names is None else list(map(str, classifier.class_names)),
    }


def _normalisation(classifier: TensorClassifier) -> list[tuple[Any, ...]]:
    step = classifier.preprocessing
    if step is not None and type(step) not in NORMALISERS:
        raise UserError(
            f"`preprocessing` is a {type(step).__name__}, and only a mean and a std are stored. Make it the last of "
            "the `preprocessing_defences`."
        )
    pair = (step.mean, step.std) if step is not None and step.apply_predict else (0.0, 1.0)
    return [tuple(np.atleast_1d(values).tolist()) for values in pair]


@torch.no_grad()
def _output_width(classifier: TensorClassifier) -> int:
    """The number of scores that the module itself gives."""
    if classifier.nb_classes != 2:
        return int(classifier.nb_classes)
    bare = _bare(classifier)
    bare.model.pairs_single_score = False
    return bare._outputs(bare._prepared(any_images(bare, 2))).shape[1]


def _opened(loaded: Pretrained, like: TensorClassifier, **settings: Any) -> TensorClassifier:
    return _bare(like).from_pretrained(loaded, precision="float32", device=like.device, **settings)


def _check_defences(classifier: TensorClassifier, loaded: Pretrained) -> None:
    classes = [kind for defence in classifier.defences for kind in classes_in(defence)]
    restored = _opened(loaded, classifier, defence_classes=classes)
    images = any_images(classifier, _NB_PROBES)
    with torch.no_grad():
        logits = classifier._outputs(classifier._prepared(images))
    stages = (classifier.logits, restored.logits, images), (classifier._postprocessed, restored._postprocessed, logits)
    for original, again, x in stages:
        if not _same(original, again, x):
            raise UserError(
                f"Nothing was saved, since the classifier answers differently once it is loaded. Its defences "
                f"({', '.join(kind.__name__ for kind in classes) or 'none'}) must keep their arguments unchanged."
            )


@torch.no_grad()
def _same(original: Callable[[Tensor], Tensor], restored: Callable[[Tensor], Tensor], x: Tensor) -> bool:
    """Under the same draws. What draws from a generator of its own cannot be compared, and passes."""

    def answer(function: Callable[[Tensor], Tensor]) -> Tensor:
        with seeded(0, "saving"), full_precision():
            return function(x.clone())

    def agree(first: Tensor, second: Tensor) -> bool:
        return first.shape == second.shape and relative_gap(first, second) <= _TOLERANCE

    expected = check_scores(answer(original))
    return agree(expected, answer(restored)) or not agree(expected, answer(original))
