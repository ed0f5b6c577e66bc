"""`to_module`: a classifier as one torch module, from pixels to what `predict` answers."""

import copy
from collections.abc import Sequence

import torch
from art.preprocessing.standardisation_mean_std.utils import broadcastable_mean_std
from torch import Tensor, nn

from art_vit.estimators.base import TensorClassifier
from art_vit.estimators.classifier import VisionClassifier
from art_vit.estimators.ensemble import resized, tally
from art_vit.estimators.inputs import check_shape
from art_vit.estimators.saving import NORMALISERS, check_whole, output_width
from art_vit.estimators.scores import are_probabilities
from art_vit.estimators.serving.stages import Logarithm, Network, Normalisation, Processing, Stage, TwoLogits
from art_vit.estimators.trial import any_images
from art_vit.models.twin import lock_of
from art_vit.randomness import RandomStream, seeded

_NB_PROBES = 8


class ServedModel(nn.Module):
    """Pixels in, scores out. Its attributes say, as the estimator's do, what the pixels and the scores are."""

    def __init__(self, classifier: TensorClassifier, stages: Sequence[nn.Module]) -> None:
        super().__init__()
        self.stages = nn.Sequential(*stages)
        self.input_shape = tuple(classifier.input_shape)
        self.input_shapes = list(getattr(classifier, "input_shapes", [self.input_shape]))
        self.clip_values = copy.copy(classifier.clip_values)
        self.channels_first = classifier.channels_first
        self.class_names = copy.copy(classifier.class_names)
        self.reject_class = classifier.reject_class

    def forward(self, x: Tensor) -> Tensor:
        check_shape(self, tuple(x.shape))  # type: ignore[arg-type]
        return self.stages(x.float())


class Vote(Stage):
    """An ensemble's rule. Every member sees every image, so that the graph does not depend on the draw."""

    name = "The ensemble's rule"

    def __init__(self, members: Sequence[ServedModel], rule: str) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.rule = rule
        self.streams = [RandomStream(None)]
        self._layouts = [(member.input_shape, member.channels_first) for member in members]

    def forward(self, x: Tensor) -> Tensor:
        pairs = zip(self.members, self._layouts, strict=True)
        logits = torch.stack([member(resized(x, *layout)) for member, layout in pairs])
        M, B, K = logits.shape
        if self.rule != "random":
            return tally(logits, self.rule)
        if M == 1:
            return logits[0]
        luck = torch.rand((M, B, 1), generator=self.streams[0].generator(x.device), device=x.device)
        return logits.gather(0, luck.argmax(0, keepdim=True).expand(1, B, K))[0]

    def extra_repr(self) -> str:
        return repr(self.rule)


@torch.inference_mode(False)
def served_model(classifier: TensorClassifier) -> ServedModel:
    with torch.no_grad(), seeded(0, "try out"):
        module = _served(classifier, {}, as_member=False)
    return module.to(classifier.device).eval().requires_grad_(False)


def _served(classifier: TensorClassifier, copies: dict[int, object], as_member: bool) -> ServedModel:
    """`copies` lets members that share their weights go on sharing them."""
    check_whole(classifier)
    stages: list[nn.Module]
    if isinstance(classifier, VisionClassifier):
        stages = _stages(classifier, copies, as_member)
    else:
        members = [_served(member, copies, as_member=True) for member in classifier.model.estimators]
        stages = [Vote(members, classifier.model.rule)]
    if as_member and are_probabilities(classifier.scores(any_images(classifier, _NB_PROBES))):
        stages.append(Logarithm())
    return ServedModel(classifier, stages)


def _stages(classifier: VisionClassifier, copies: dict[int, object], as_member: bool) -> list[nn.Module]:
    model = classifier.model
    images = any_images(classifier, _NB_PROBES)
    stages: list[nn.Module] = []
    for step in classifier.preprocessing_operations:
        if step.apply_predict and type(step) in NORMALISERS:
            stages.append(Normalisation(*map(torch.tensor, broadcastable_mean_std(images, step.mean, step.std))))
        elif step.apply_predict:
            stages.append(Processing(step))
    with lock_of(model.plain):
        plain = copy.deepcopy(getattr(model.plain, "_orig_mod", model.plain), copies)
    stages.append(Network(plain, copy.deepcopy(model.defences), classifier.nb_classes))
    is_single = output_width(classifier) == 1
    if is_single:
        classifier.logits(images)  # It learns from a pass whether the score is a probability.
    pairing = TwoLogits(bool(model.single_score.is_probability))
    if is_single and model.pairs_single_score:
        stages.append(pairing)
        is_single = False
    stages += [Processing(step, is_single) for step in classifier.postprocessing_defences or [] if step.apply_predict]
    return [*stages, pairing] if is_single and as_member else stages
