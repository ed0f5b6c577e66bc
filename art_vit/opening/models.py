"""`open_model`, through which every command and every study opens its models."""

import itertools
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from torch import nn

from art_vit.data import open_dataset
from art_vit.data.images import geometry_of
from art_vit.data.labels import are_real_names
from art_vit.errors import UserError
from art_vit.estimators.proofs import split_stored_proof
from art_vit.estimators.stored_defences import restored_defence
from art_vit.models.loading import ModelLoadError, is_zero_shot, member_folders, stored_in
from art_vit.models.stored import StoredEnsemble
from art_vit.opening import plug_ins
from art_vit.opening.defence_names import make_defence, split_defences
from art_vit.opening.deployed import open_endpoint, open_onnx_file
from art_vit.opening.description import ModelDescription, is_onnx, is_url, shown
from art_vit.opening.modules import load_module
from art_vit.opening.opened import OpenedModel, shared_class_names
from art_vit.randomness import seeded
from art_vit.spelling import are_reordered

_OF_ONE_MODEL = ("weights", "args", "input_shape", "mean", "std", "templates")


class Purpose(StrEnum):
    """What a model is opened for. Each value completes the sentence "It cannot …"."""

    MEASURE = "be measured"
    SURROGATE = "serve as a surrogate"
    TRAIN = "be trained"
    EXPORT = "be exported"


def open_model(
    description: ModelDescription,
    *,
    purpose: Purpose = Purpose.MEASURE,
    defences: Sequence[str] | None = None,
    pretrained: bool = True,
    seed: int = 0,
    data: Mapping[str, Any] | None = None,
    like: Collection[OpenedModel] = (),
    device: str | None = "cpu",
) -> OpenedModel:
    """Open a model of any kind, or refuse a kind that cannot serve the `purpose`.

    :param defences: As users type them, such as `["SND:0.02"]` or `["none"]`. They replace the saved ones.
    :param pretrained: False gives a named architecture random weights.
    :param seed: The seed of whatever weights are drawn at random.
    :param data: The arguments of `open_dataset` for the images, from which an endpoint takes its size and classes,
        and a zero-shot model its classes.
    :param like: Models whose classes an endpoint or a zero-shot model shares, in their order.
    :param device: Where an ONNX file is converted.
    """
    source = description.source or ""
    parts = [part for text in defences or [] for part in split_defences(text)]
    if is_url(source) and purpose != Purpose.MEASURE:
        raise UserError(f"{shown(source)} cannot {purpose}: an endpoint gives only answers, and not its weights.")
    if is_onnx(source) and purpose in (Purpose.TRAIN, Purpose.EXPORT):
        raise UserError(f"{source} cannot {purpose}: an ONNX file is a finished export. Give the model behind it.")
    # Nothing can be taken off these, so `none` is refused, while an ONNX file may still get defences on top.
    is_fixed = is_url(source) or is_onnx(source)
    if defences and not (is_fixed and parts):
        if description.defence_classes:
            raise UserError("--defence replaces the folder's defences, so --defence-class would do nothing.")
        description = description.model_copy(update={"saved_defences": False})
    if is_url(source):
        model = open_endpoint(description, data or {}, like)
    elif is_onnx(source):
        model = open_onnx_file(description, device)
    else:
        model = _open_local(description, pretrained, seed)
    if model.text_encoder is not None:
        model = _with_zero_shot_head(model, description, purpose, data, like)
    if model.members and purpose == Purpose.TRAIN:
        raise UserError(f"{source} cannot {purpose}: it is an ensemble. Give one member's folder, such as member-0.")
    if purpose == Purpose.SURROGATE and not model.has_gradients:
        raise UserError(f"{source} cannot {purpose}: it has no gradients. {model.deployed.why_no_gradients}")
    if purpose == Purpose.TRAIN:
        model.proof = None
    model = model.with_defences(lambda side: [make_defence(*part, side) for part in parts]) if parts else model
    if purpose == Purpose.TRAIN and model.proof is not None:
        raise UserError(f"To train for a {model.proof.kind.__name__}, give --sticker or --sigma in place of --defence.")
    return model


def learns_its_classes(description: ModelDescription) -> bool:
    """Whether the model may take its classes from others, and so is best opened after them."""
    with suppress(ModelLoadError):  # It is reported when the model is opened.
        return description.is_endpoint or (not description.class_names and is_zero_shot(description.source or ""))
    return False


def check_same_classes(models: Mapping[str, OpenedModel]) -> None:
    """Require that one array of labels means the same to all the models."""
    counts = {name: max(2, model.nb_classes) for name, model in models.items()}
    if len(set(counts.values())) > 1:
        raise UserError(f"The models share their labels, but their numbers of classes differ: {counts}.")
    named = [(name, model.class_names) for name, model in models.items() if model.class_names]
    for (first_name, first_names), (name, names) in itertools.combinations(named, 2):
        if are_reordered(names, first_names):
            raise UserError(
                f"The classes of {name} are those of {first_name} in another order, so the two cannot share labels. "
                "Use models whose classes are in the same order."
            )


def _with_zero_shot_head(
    model: OpenedModel,
    description: ModelDescription,
    purpose: Purpose,
    data: Mapping[str, Any] | None,
    like: Collection[OpenedModel],
) -> OpenedModel:
    """The classes are the user's, or else the other models', or else the data's."""
    names = description.class_names or (data or {}).get("class_names")
    if names is None and are_real_names(shared := shared_class_names(like)):
        names = shared
    is_labelled = True
    if names is None and data is not None:
        images = open_dataset(**data)
        is_labelled = images.labels is not None
        names = images.own_names if are_real_names(images.own_names) else None
    if names is not None:
        return model.with_classes(names, description.templates)
    if purpose == Purpose.TRAIN and is_labelled and not description.templates:
        return model  # It gets a new head, as does any checkpoint that has none.
    reason = "" if data is None else ", and the data has none: numbers and placeholders such as class_0 are not names"
    raise UserError(
        f"{description.source or description.factory} is a zero-shot model, which needs the names of its classes"
        f"{reason}. Give them in the order of the labels, as --classes or `class_names`."
    )


def _open_local(description: ModelDescription, pretrained: bool, seed: int) -> OpenedModel:
    source = description.source or ""
    stored = stored_in(source) if os.path.isdir(source) else None
    if isinstance(stored, StoredEnsemble):
        return _open_ensemble(description, stored)
    with seeded(seed, "initial weights"):
        model = OpenedModel(**vars(load_module(description, pretrained)))
    if not description.saved_defences:
        return model.with_defences(lambda _: [])
    classes = [plug_ins.load(reference) for reference in description.defence_classes]
    others, model.proof = split_stored_proof(model.stored_defences)
    try:
        model.defences = [restored_defence(each, classes) for each in others]
    except ModelLoadError as error:
        raise UserError(
            f"{error} A command takes --defence-class FILE.py:CLASS, or --defence none for the weights alone. A "
            'study takes defence_classes = ["FILE.py:CLASS"], or saved_defences = false.'
        ) from error
    return model


def _open_ensemble(description: ModelDescription, stored: StoredEnsemble) -> OpenedModel:
    if fixed := [key for key in _OF_ONE_MODEL if getattr(description, key)]:
        raise UserError(f"`{fixed[0]}` is for one model, but {description.source} holds an ensemble. Remove it.")
    # An ensemble takes its images as its first member does.
    shared: dict[str, Any] = geometry_of(stored)._asdict()
    shared["crop_pct"] = description.crop_pct or stored.crop_pct
    shared["class_names"] = description.class_names or stored.class_names
    members = {}
    for folder in member_folders(Path(str(description.source)), stored):
        member = _open_local(description.model_copy(update={"source": str(folder)}), pretrained=True, seed=0)
        members[folder.name] = replace(member, **shared)
    own: dict[str, Any] = {"input_shape": stored.input_shape, "rule": stored.rule, "members": members}
    return replace(members[folder.name], module=nn.Module(), estimator=None, defences=[], proof=None, **own)
