"""Migrates a pickle of `to_module()` without a version, which holds a sequence of stages."""

from typing import Any

import torch
from torch import nn

from art_vit.estimators import shipping
from art_vit.estimators.classifier import VisionClassifier
from art_vit.estimators.ensemble import Ensemble
from art_vit.estimators.preprocessing import Normalise
from art_vit.estimators.serving.stages import Network, Processing, TwoLogits


class Vote(nn.Module):
    """Holds an ensemble's `members` and `rule`."""

    members: list[shipping.ServedModel]
    rule: str


class ServedModel(shipping.ServedModel):
    """Builds today's module from the stages as it is loaded."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "classifier" in state:  # A copy of one that is migrated already.
            super().__setstate__(state)
            return
        stages: list[Any] = list(state["_modules"]["stages"])
        if isinstance(stages[0], Vote):
            members = [member.classifier for member in stages[0].members]
            classifier = Ensemble(members, stages[0].rule, input_shape=state["input_shape"])
        else:
            classifier = _classifier(stages, state)
        classifier.class_names = state["class_names"]
        super().__init__(classifier, classifier)
        self.eval()


def _classifier(stages: list[Any], state: dict[str, Any]) -> Any:
    place = next(index for index, stage in enumerate(stages) if isinstance(stage, Network))
    network = stages[place]
    classifier = VisionClassifier(
        network.model,
        input_shape=state["input_shape"],
        nb_classes=network.nb_classes,
        channels_first=state["channels_first"],
        clip_values=state["clip_values"],
        preprocessing_defences=[_preprocessor(stage) for stage in stages[:place]],
        postprocessing_defences=[stage.defence for stage in stages[place:] if isinstance(stage, Processing)],
        preprocessing=None,
        defences=network.defences,
        device=next(network.model.parameters(), torch.empty(0)).device,
    )
    classifier.model.pairs_single_score = any(isinstance(stage, TwoLogits) for stage in stages[place + 1 : place + 2])
    return classifier


def _preprocessor(stage: Any) -> Any:
    if isinstance(stage, Processing):
        return stage.defence
    return Normalise(stage.mean.numpy(force=True), stage.std.numpy(force=True), device_type="cpu")
