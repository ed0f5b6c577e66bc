"""Endpoints and ONNX files as a study's models."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from art_vit.data import open_dataset
from art_vit.errors import UserError
from art_vit.estimators import VisionClassifier
from art_vit.estimators.inputs import real_classes
from art_vit.studies.deployed import is_url, open_endpoint, open_onnx_file
from art_vit.studies.sections import Data, Weights
from art_vit.studies.study_model import StudyModel


def load_deployed(section: Weights, data: Data, others: Mapping[str, StudyModel]) -> StudyModel:
    """`others` are the models that are loaded already, whose classes this one must share."""
    source = str(section.source)
    options = dict(section.args)
    if section.weights or section.defence_classes or not section.saved_defences:
        raise UserError(
            "A URL or an ONNX file is taken as it is. Leave out `weights`, `saved_defences` and `defence_classes`."
        )
    if section.mean or section.std:
        options["preprocessing"] = section.mean or 0.0, section.std or 1.0
    estimator: Any
    if is_url(source):
        names = section.class_names or next((each.class_names for each in others.values() if each.class_names), None)
        count = next((each.nb_classes for each in others.values()), None)
        images = open_dataset(data.source, split=data.split, labels=data.labels, class_names=names, nb_classes=count)
        if count and not names and len(images.class_names or []) != count:
            options.setdefault("nb_classes", count)
        estimator = open_endpoint(source, images, section.input_shape, names, **options)
    else:
        estimator = open_onnx_file(source, section.input_shape, section.class_names, **options | {"device": "cpu"})
    estimator.crop_pct = section.crop_pct or estimator.crop_pct
    channels = estimator.input_shape[0]
    described = estimator.input_shape, real_classes(estimator), (0.0,) * channels, (1.0,) * channels
    model = StudyModel(nn.Module(), *described, estimator.crop_pct, estimator.interpolation, estimator.class_names)
    # A plain module would forget that the file rounds its images, or that its last score is a rejection.
    if not isinstance(estimator, VisionClassifier) or estimator.quantised or estimator.reject_class is not None:
        return replace(model, deployed=estimator)
    mean, std = (tuple(np.ravel(getattr(estimator.preprocessing, name)).tolist()) for name in ("mean", "std"))
    return replace(model, module=estimator.model.plain, mean=mean, std=std)
