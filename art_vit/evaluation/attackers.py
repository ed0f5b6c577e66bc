"""The threat models, and the strongest attackers that we have for each."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from art.attacks import EvasionAttack
from art.estimators.classification import PyTorchClassifier

from art_vit import attacks
from art_vit.attacks.base import check_norm
from art_vit.attacks.gradient.rival_descent import RivalDescent
from art_vit.attacks.transfer.transfer_attack import Surrogates
from art_vit.checks import check_choice, check_count, check_number
from art_vit.defences import AAA
from art_vit.errors import UserError
from art_vit.estimators.classifier import VisionClassifier
from art_vit.estimators.ensemble import Ensemble
from art_vit.estimators.inputs import real_classes
from art_vit.estimators.interface import Classifier
from art_vit.estimators.surrogates import GradientAveraging, wrapped
from art_vit.estimators.views import Answers, as_tensor_classifier

ALL_THREAT_MODELS = {
    "labels": "sees the class given to each image that it sends, and nothing else",
    "queries": "sees the scores of the images that it sends, and nothing else",
    "surrogate": "has other models for the same task, and sees the scores of the images that it sends",
    "public_weights": "has a copy of the model without its defences, and sends no query",
    "white_box": "has the model with its defences, and can average its gradients",
}
DEFAULT_THREAT_MODELS = ("queries", "public_weights", "white_box")
PLAIN_SQUARE = "Square"
_NB_RIVALS = 4
RIVALS = f"PGD towards each of {_NB_RIVALS} wrong classes"
# Far enough past the boundary that no draw of a defence undoes it.
_PUSH_ON = 10.0

Attackers = dict[str, EvasionAttack]


def attackers_of(
    threat_model: str,
    estimator: Classifier,
    *,
    eps: float,
    norm: float | str = math.inf,
    targeted: bool = False,
    max_queries: int = 2000,
    surrogates: Surrogates = (),
    undefended: PyTorchClassifier | None = None,
    max_iter: int = 20,
    nb_gradients: int = 20,
    batch_size: int = 64,
) -> Attackers:
    """The attacks that `audit` runs under one threat model, by name. The arguments are those of `audit`.

    None has a seed of its own. Judge them with `evaluate(estimator, attack, x, y, eps=eps, norm=norm)`.
    """
    check_choice("threat_models", threat_model, ALL_THREAT_MODELS)
    check_number("eps", eps, above=True)
    for name, count in {"max_queries": max_queries, "max_iter": max_iter, "nb_gradients": nb_gradients}.items():
        check_count(name, count)
    order = check_norm("The audit", norm, (math.inf, 2.0))
    common = {"eps": eps, "norm": order, "targeted": targeted, "batch_size": batch_size, "verbose": False}
    asking = {**common, "max_queries": max_queries}
    if threat_model == "labels":
        return _label_attackers(estimator, asking)
    if threat_model == "queries":
        return _score_attackers(estimator, asking)
    if threat_model == "surrogate":
        return _surrogate_attackers(estimator, surrogates, max_iter, nb_gradients, asking)
    if not Answers(estimator).can_be_watched and (threat_model == "white_box" or undefended is None):
        raise TypeError(
            f"The threat model {threat_model!r} needs the model's gradients, but {type(estimator).__name__} is not a "
            'PyTorchClassifier, or overrides `predict`. Pass threat_models=["labels", "queries"], which only send '
            "images."
        )
    if threat_model == "public_weights":
        public = without_defences(estimator) if undefended is None else undefended
        return _transfer_attackers(public, max_iter, nb_gradients, common)
    return _white_box_attackers(estimator, max_iter, nb_gradients, common)


def without_defences(estimator: Classifier) -> PyTorchClassifier:
    """The same weights, and under an ensemble's rule the same members, with our defences off."""
    view = as_tensor_classifier(estimator)
    if isinstance(view, Ensemble):
        return Ensemble([without_defences(member) for member in view.members], view.rule, input_shape=view.input_shape)
    if not isinstance(view, VisionClassifier):
        raise UserError(
            f"The defences of {type(view).__name__} cannot be taken off. Pass the model without its defences as "
            "`undefended`."
        )
    return view.with_defences(None)


def _label_attackers(estimator: Classifier, settings: dict[str, Any]) -> Attackers:
    """One for random models and one for the others. Both run, since a label may hide that a model is random."""
    found: Attackers = {"LabelRegression": attacks.LabelRegression(estimator, **settings)}
    if settings["norm"] == math.inf:
        return {**found, "RayS": attacks.RayS(estimator, **settings)}
    walk = attacks.HopSkipJump if settings["targeted"] else attacks.GeoDA
    return {**found, walk.__name__: walk(estimator, **_without("eps", settings))}


def _score_attackers(estimator: Classifier, settings: dict[str, Any]) -> Attackers:
    budget = settings["max_queries"]
    side = sorted(estimator.input_shape)[1]
    pixel_eps = settings["eps"] / math.prod(estimator.input_shape) ** (1 / settings["norm"])
    aware = {**settings, "margin": _PUSH_ON, "aaa_period": _aaa_period(estimator)}
    probing = partial(attacks.NES, estimator, nb_samples=max(2, budget // 20), **aware)
    return {
        PLAIN_SQUARE: attacks.Square(estimator, **settings),
        "Square, re-reading and pushing on": attacks.Square(estimator, reread=True, **aware),
        "Square, averaging 4 and pushing on": attacks.Square(estimator, repeats=min(4, budget), **aware),
        "NES, probes of ε on a fine grid": probing(sigma=pixel_eps, tile=max(1, side // 32)),
        "NES, probes of ε on a coarse grid": probing(sigma=pixel_eps, tile=max(1, side // 16)),
        "NES, probes of 3ε on a coarse grid": probing(sigma=3 * pixel_eps, tile=max(1, side // 16)),
        "ScoreRegression": attacks.ScoreRegression(estimator, **_without("margin", aware)),
    }


def _surrogate_attackers(
    estimator: Classifier, surrogates: Surrogates, steps: int, nb_gradients: int, settings: dict[str, Any]
) -> Attackers:
    models = list(surrogates) if isinstance(surrogates, Sequence) else [surrogates]
    if not models:
        raise UserError("The threat model 'surrogate' needs other models for the same task, as `surrogates=[...]`.")
    aware = {**settings, "aaa_period": _aaa_period(estimator)}
    guided = attacks.GFCS(estimator, models, transfer_steps=steps, nb_copies=nb_gradients, **aware)
    channels = 0 if models[0].channels_first else -1
    if models[0].input_shape[channels] != estimator.input_shape[channels]:
        raise UserError(
            "The `surrogates` must order their image axes as the attacked model does. Check their `channels_first`."
        )
    is_as_the_target = len(models) == 1 and tuple(models[0].input_shape) == tuple(estimator.input_shape)
    together = models[0] if is_as_the_target else Ensemble(models, input_shape=tuple(estimator.input_shape))
    return {
        **_transfer_attackers(together, steps, nb_gradients, _without("max_queries", settings)),
        "GFCS": guided,
        # A surrogate may be no guide at all.
        PLAIN_SQUARE: attacks.Square(estimator, **settings),
        "ScoreRegression": attacks.ScoreRegression(estimator, **aware),
    }


def _transfer_attackers(model: PyTorchClassifier, steps: int, nb_gradients: int, settings: dict[str, Any]) -> Attackers:
    copying = {**settings, "max_iter": steps, "nb_copies": nb_gradients}
    return {
        **_gradient_attackers(model, _averaged(model, nb_gradients), steps, nb_gradients, settings),
        "BSR": attacks.BSR(model, **copying),
        "MEF": attacks.MEF(model, **copying),
    }


def _white_box_attackers(estimator: Classifier, steps: int, nb_gradients: int, settings: dict[str, Any]) -> Attackers:
    averaged = _averaged(estimator, nb_gradients)
    found = _gradient_attackers(estimator, averaged, steps, nb_gradients, settings)
    if settings["targeted"]:
        return {**found, "APGD-CE": attacks.white_box("APGD", averaged, max_iter=steps, **settings)}
    is_single = not any(isinstance(part, Ensemble) for part in [estimator, *wrapped(estimator)])
    if is_single and averaged is estimator and real_classes(estimator) >= 3:
        shared = {"max_iter": steps, "batch_size": settings["batch_size"]}
        found[RIVALS] = RivalDescent(estimator, settings["eps"], settings["norm"], _NB_RIVALS, **shared)
    options = {**settings, "steps": steps, "eot_iter": 1 if averaged is estimator else nb_gradients}
    options["norm"] = "Linf" if settings["norm"] == math.inf else "L2"
    for loss in ("ce", "dlr") if real_classes(estimator) >= 3 else ("ce",):
        found[f"APGD-{loss.upper()}"] = attacks.TorchAttack(estimator, "APGD", loss=loss, **options)
    return found


def _gradient_attackers(
    model: PyTorchClassifier, averaged: PyTorchClassifier, steps: int, nb_gradients: int, settings: dict[str, Any]
) -> Attackers:
    found: Attackers = {"PGD": attacks.white_box("PGD", averaged, max_iter=steps, **settings)}
    if settings["norm"] == math.inf:
        found["BalancedSAGA"] = attacks.BalancedSAGA(model, max_iter=steps, nb_draws=nb_gradients, **settings)
    return found


def _averaged(model: PyTorchClassifier, nb_gradients: int) -> PyTorchClassifier:
    return model if Answers(model).is_deterministic else GradientAveraging(model, nb_gradients)


def _aaa_period(estimator: Classifier) -> float | None:
    parts = estimator.members if isinstance(estimator, Ensemble) else [estimator]
    steps = [step for part in parts for step in getattr(part, "postprocessing_defences", None) or []]
    return next((step.period for step in steps if isinstance(step, AAA)), None)


def _without(name: str, settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key != name}
