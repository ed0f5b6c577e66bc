"""Whether the work that a folder holds was done on this very model."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from art_vit.assessment.journal import CLEAN, RESULT, Steps
from art_vit.attacks.declaration import ATTACKS
from art_vit.estimators import Ensemble, OnnxClassifier
from art_vit.estimators.traits import witness
from art_vit.estimators.views import Answers
from art_vit.evaluation.cascade import REVISION
from art_vit.evaluation.plans import Setup
from art_vit.runs.store import digest
from art_vit.studies.protocols.base import JUDGE_REVISION, attacks_revision

_NB_WITNESSES = 48
# The share of the answers that all stored draws agreed on, and that a new draw contradicts.
_SURPRISES_IF_RANDOM = 0.2
_SURPRISES_OTHERWISE = 0.02


def key_of(setup: Setup) -> str:
    models = [setup.estimator, *setup.surrogates, *([] if setup.undefended is None else [setup.undefended])]
    revisions = REVISION, JUDGE_REVISION, attacks_revision(ATTACKS)
    return digest(repr(setup.plan), revisions, [list(_parts(model)) for model in models])


def _parts(estimator: Any) -> Iterator[object]:
    """What can be read off the estimator. Of an endpoint, that is little more than its address."""
    yield type(estimator).__name__, estimator.input_shape, estimator.nb_classes, getattr(estimator, "name", None)
    steps = [*getattr(estimator, "preprocessing_operations", []), *(estimator.postprocessing_defences or [])]
    for step in [*steps, *getattr(estimator, "defences", [])]:
        settings = {name: getattr(step, name, None) for name in getattr(step, "params", [])}
        yield type(step).__name__, re.sub(r" at 0x[0-9a-f]+", "", repr((step, settings)))
    if isinstance(estimator, Ensemble):
        yield estimator.rule, [list(_parts(member)) for member in estimator.members]
    elif isinstance(estimator, OnnxClassifier):
        with estimator.path.open("rb") as file:
            yield hashlib.file_digest(file, "sha256").hexdigest()
    elif isinstance(getattr(estimator, "model", None), torch.nn.Module):
        weights = hashlib.sha256()
        for tensor in estimator.model.state_dict().values():
            if isinstance(tensor, torch.Tensor):
                dense = tensor.dequantize() if tensor.is_quantized else tensor
                weights.update(dense.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        yield weights.hexdigest(), getattr(estimator, "precision", None)


def answers_as_before(setup: Setup, x: np.ndarray, labels: np.ndarray, steps: Steps) -> bool:
    """Ask again about some of a shard's images, and about its examples, which lie where any change shows first."""
    result = steps.get(RESULT)
    clean = steps.get(CLEAN)
    if result is not None:
        clean = {"answers": result["clean_answers"], "witness": result["witness"]}
    if clean is None:
        return True
    batch_size = setup.plan.effort.batch_size
    x = x[:_NB_WITNESSES]
    labels = labels[:_NB_WITNESSES]
    groups = [(x, clean["answers"][:, :_NB_WITNESSES])]
    if result is not None and len(result["example rows"]):
        groups.append((result["example attacked"], result["example answers"]))
    is_random = setup.traits.is_random or bool(result is not None and result["is_random"])
    for points, stored in groups:
        unanimous = (stored == stored[0]).all(0)
        surprises = (unanimous & (Answers(setup.estimator).labels(points, batch_size) != stored[0])).sum()
        if surprises > (
            max(3, _SURPRISES_IF_RANDOM * len(points)) if is_random else _SURPRISES_OTHERWISE * len(points)
        ):
            return False
    if not len(clean["witness"]) or (is_random and not Answers(setup.estimator).can_be_watched):
        return True
    now, again = (witness(setup.estimator, x, labels, batch_size) for _ in range(2))
    follows_its_seed = np.allclose(now, again, rtol=1e-4, atol=1e-4)
    return not follows_its_seed or np.allclose(now, clean["witness"], rtol=1e-3, atol=1e-3)
