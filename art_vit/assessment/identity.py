"""Which stored work belongs to an assessment's model and settings."""

import numpy as np

from art_vit.assessment.journal import CLEAN, RESULT, Steps
from art_vit.attacks.declaration import ATTACKS
from art_vit.estimators.interface import Classifier
from art_vit.estimators.views import Answers
from art_vit.estimators.wrappers import ProvingClassifier
from art_vit.evaluation.plans import Setup
from art_vit.evaluation.revisions import CASCADE_REVISION, JUDGE_REVISION, attacks_revision
from art_vit.runs.identity import (
    behaves_as_recorded,
    can_be_hashed,
    contents_of,
    nb_images_to_record,
    record_of,
    repeats_its_answers,
)
from art_vit.runs.store import digest
from art_vit.threats import Ball, Sticker

_MODEL = "model"
_NB_RECORDED = 8
_NB_ASKED_AGAIN = 48


def key_of(setup: Setup) -> str:
    models = [setup.estimator, *setup.surrogates, *([] if setup.undefended is None else [setup.undefended])]
    revisions = CASCADE_REVISION, JUDGE_REVISION, attacks_revision(ATTACKS)
    return digest(repr(setup.plan), revisions, [list(contents_of(model)) for model in models])


def is_reusable(setup: Setup) -> bool:
    """Whether `key_of` covers all that decides the results. An endpoint, or a user's own attacks, may change unseen."""
    return can_be_hashed(setup.estimator) and type(setup.plan.change) in (Ball, Sticker)


def record_model(setup: Setup, x: np.ndarray, steps: Steps) -> None:
    """Keep what the model does with the first of `x`.

    A black box that is random or gives only labels would cost many calls, and its stored answers tell as much.
    """
    traits = setup.traits
    is_black_box = not Answers(setup.estimator).can_be_watched
    if not (is_black_box and (traits.is_random or traits.answers == "labels")):
        count = min(_NB_RECORDED, nb_images_to_record(setup.estimator))
        steps.put(_MODEL, record_of(_recorded(setup), x[:count], is_steady=is_black_box))


def is_same_model(setup: Setup, x: np.ndarray, steps: Steps, of_model: Steps) -> bool:
    """Ask again about some of a shard's images, and about its examples, which lie where any change shows first.

    :param steps: The stored steps of the shard with the images `x`.
    :param of_model: Where `record_model` has kept its record.
    """
    record = of_model.get(_MODEL)
    if record is not None and not behaves_as_recorded(_recorded(setup), record):
        return False
    groups = []
    is_random = setup.traits.is_random
    if (result := steps.get(RESULT)) is not None:
        groups = [(x, result["clean_answers"])]
        if setup.plan.threat_models:
            groups.append((result["example attacked"], result["example answers"]))
        is_random |= bool(result["is_random"])
    elif (clean := steps.get(CLEAN)) is not None:
        groups = [(x, clean["answers"])]
    for points, stored in groups:
        answers = Answers(setup.estimator).labels(points[:_NB_ASKED_AGAIN], setup.plan.effort.batch_size)
        draws = stored[:, :_NB_ASKED_AGAIN]
        if not repeats_its_answers(answers, draws[0], (draws == draws[0]).mean(0), is_random):
            return False
    return True


def _recorded(setup: Setup) -> Classifier:
    """A wrapper with a proof takes many passes for an answer, and adds only its settings, which the key has."""
    model = setup.estimator
    return model.estimator if isinstance(model, ProvingClassifier) else model
