"""`assess`: one call from a model, images and a radius to a verdict."""

import math
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier
from numpy.typing import ArrayLike

from art_vit.assessment.cautions import cautions
from art_vit.assessment.costs import Costs
from art_vit.assessment.lineups import INCLUDED, Plan, Setup
from art_vit.assessment.observation import NB_OBSERVED, Traits, observe, why_only_queries
from art_vit.assessment.results import Assessment, gathered
from art_vit.assessment.schedule import Images, Schedule
from art_vit.assessment.workers import workers_for
from art_vit.attacks.base import check_limits, check_norm
from art_vit.attacks.transfer.transfer_attack import Surrogates
from art_vit.checks import check_choice, check_count, check_number, check_seed
from art_vit.errors import UserError
from art_vit.estimators.base import has_own_predict
from art_vit.estimators.inputs import checked_images, class_indices, real_classes
from art_vit.estimators.interface import Classifier
from art_vit.estimators.views import as_tensor_classifier
from art_vit.evaluation.attackers import ALL_THREAT_MODELS, without_defences
from art_vit.evaluation.requirements import CLEAN, Requirement, parse_requirements
from art_vit.randomness import derive_seed, seeded
from art_vit.runs.cluster import RayOptions
from art_vit.runs.folder import claimed, clear_verdict
from art_vit.runs.guards import refusing_exits
from art_vit.runs.limits import LIMIT_ERRORS, Limits, Spending
from art_vit.threats.constraint import GREY_LEVELS, Constraint

_MOST_DRAWS = 1000
_NOT_ASKED = "It was not among the threat models that were asked for."
_USUAL_SHARD = 64


@refusing_exits()
def assess(
    estimator: Classifier,
    x: np.ndarray | Images,
    y: ArrayLike,
    *,
    eps: float,
    norm: float | str = np.inf,
    require: str | Sequence[str | Requirement] = (),
    threat_models: Sequence[str] | None = None,
    max_queries: int = 2000,
    surrogates: Surrogates = (),
    undefended: PyTorchClassifier | None = None,
    max_images: int | None = None,
    max_calls: int | None = None,
    max_minutes: float | None = None,
    stop_early: bool = True,
    out: str | Path | None = None,
    dry_run: bool = False,
    ray: bool = False,
    ray_address: str | None = None,
    workers: int | None = None,
    max_iter: int = 20,
    nb_gradients: int = 20,
    draws: int = 10,
    batch_size: int = 64,
    seed: int | None = 0,
    verbose: bool = True,
) -> Assessment:
    """The worst case of `audit` under each threat model, for a fraction of its work. Other arguments are `audit`'s.

    :param require: Such as `["clean>=70%", "labels>=50%"]`. The result's `met` and `checks` give the verdict.
    :param threat_models: By default, all that apply to the model.
    :param max_images: Assess only so many, chosen at random.
    :param max_calls: The most calls to an endpoint, or passes through any other model, in this start.
    :param stop_early: Leave the remaining images once every requirement is settled.
    :param out: A folder that keeps finished work. The same call then goes on from there.
    :param dry_run: Only look at the model, and state the cost.
    :param ray: Start Ray on this machine, on loopback only. `ray_address` joins a cluster instead.
    """
    folder = None if out is None or dry_run else Path(out).expanduser()
    if folder is not None:
        clear_verdict(folder)
    limits = Limits(max_calls, max_minutes)
    ray_options = RayOptions(ray, ray_address, workers)
    requirements = parse_requirements(require)
    counts = {"max_queries": max_queries, "max_iter": max_iter, "nb_gradients": nb_gradients, "draws": draws}
    counts |= {"batch_size": batch_size}
    _check_arguments(counts, max_images, seed)
    norm = check_norm("An assessment", norm, (math.inf, 2.0))
    seed = derive_seed(None) if seed is None else seed
    model = _metered(estimator)
    others = list(surrogates) if isinstance(surrogates, Sequence) else [surrogates]
    _check_radius(model, eps, norm)
    x = checked_images(model, x) if isinstance(x, np.ndarray | torch.Tensor | list) else x
    labels = class_indices(y, real_classes(model), len(x))
    if not len(x):
        raise UserError("An assessment needs at least one image.")
    means = bool(others), undefended is not None
    asked = _asked_for(threat_models, requirements, *means)
    _refuse_untestable(asked, _obstacles(model, why_only_queries(model), *means))
    order = np.random.default_rng(derive_seed(seed, "images")).permutation(len(x))[:max_images]
    size = math.ceil(len(order) / math.ceil(len(order) / _USUAL_SHARD))
    spending = Spending(model, limits)

    with nullcontext() if folder is None else claimed(folder, "assessment"), spending.running():
        try:
            with seeded(seed, "observation"):
                traits = observe(model, checked_images(model, x[order[:NB_OBSERVED]]), labels[order[:NB_OBSERVED]])
            obstacles = _obstacles(model, traits.why_no_gradients, *means)
            _refuse_untestable(asked, obstacles)
            threats, untested = _threat_models(asked, threat_models is None, obstacles, traits)
            # A requirement rests on attacks that were run, and never on an inference from the gradients.
            spares = all(each.figure == CLEAN for each in requirements)
            plan = Plan(float(eps), norm, threats, **counts, seed=seed, spares=spares)
            setup = Setup(model, list(map(_metered, others)), undefended and _metered(undefended), traits, plan)
            costs = Costs.of(setup)
        except LIMIT_ERRORS as error:
            raise UserError("The limit of calls is too low even to look at the model. Raise it.") from error
        spending.enforce_deadline()
        cost = costs.statement(len(order), size, spending)
        if verbose:
            print(traits, cost, sep="\n", file=sys.stderr, flush=True)
        schedule = Schedule(setup, x, labels, order, size, requirements if stop_early else [])
        stopped: str | None = "dry_run"
        if not dry_run:
            with workers_for(setup, spending, ray_options) as pool:
                stopped = schedule.run(pool, spending, costs, folder, verbose)
    result = gathered(setup, schedule.finished, len(order), requirements)
    result.stopped = stopped
    result.cost = cost
    result.untested = untested
    result.passes = spending.meter.passes
    result.seconds = time.monotonic() - limits.began
    result.calls = spending.calls
    result.class_names = getattr(model, "class_names", None)
    result.warnings = cautions(result, setup, schedule)
    if not dry_run and not schedule.finished:
        result.warnings.append(costs.advice(size))
    return result


def _check_arguments(counts: dict[str, int], max_images: int | None, seed: int | None) -> None:
    for name, count in counts.items():
        check_count(name, count)
    if max_images is not None:
        check_count("max_images", max_images)
    check_limits(counts)
    check_number("draws", counts["draws"], 1, _MOST_DRAWS)
    check_seed(seed)


def _metered(estimator: Classifier) -> Classifier:
    """ART's attacks call a stock estimator directly, where no limit could stop them."""
    if has_own_predict(estimator):
        return estimator
    view = as_tensor_classifier(estimator)
    for name in ("quantised", "class_names"):
        if view is not estimator and hasattr(estimator, name):
            setattr(view, name, getattr(estimator, name))
    return view


def _check_radius(model: Classifier, eps: float, norm: float) -> None:
    check_number("eps", eps, above=True)
    span = Constraint.of(model, eps, norm).span
    if norm == math.inf and eps > span:
        raise UserError(f"The pixels span {span:g}, so a radius of {eps:g} allows any image. Did you mean {eps:g}/255?")
    if getattr(model, "quantised", False) and eps < span / GREY_LEVELS * (1 - 1e-5):
        raise UserError("The model takes 8-bit images, so a radius below 1/255 allows no change at all.")


def _obstacles(model: Classifier, why_no_gradients: str, has_surrogates: bool, has_undefended: bool) -> dict[str, str]:
    """Why a threat model cannot be tested."""
    found = {} if has_surrogates else {"surrogate": "No other model for the task was given as a surrogate."}
    if why_no_gradients:
        return found | dict.fromkeys(["white_box", *["public_weights"] * (not has_undefended)], why_no_gradients)
    if not has_undefended:
        try:
            without_defences(model)
        except ValueError as error:
            found["public_weights"] = str(error)
    return found


def _asked_for(
    named: Sequence[str] | None,
    requirements: list[Requirement],
    has_surrogates: bool,
    has_undefended: bool,
) -> set[str]:
    if isinstance(named, str) or (named is not None and not named):
        raise UserError('`threat_models` must be a list of at least one, such as ["labels"].')
    asked = {*(named or []), *(each.figure for each in requirements if each.figure != CLEAN)}
    for threat in sorted(asked):
        check_choice("threat_models", threat, ALL_THREAT_MODELS)
    if named is not None:
        for threat, is_given in {"surrogate": has_surrogates, "public_weights": has_undefended}.items():
            if is_given and threat not in asked:
                raise UserError(f"Only the threat model {threat!r} uses that other model. Add it to `threat_models`.")
    return asked


def _refuse_untestable(asked: set[str], obstacles: dict[str, str]) -> None:
    for threat in sorted(asked & obstacles.keys()):
        raise UserError(f"The threat model {threat!r} cannot be tested. {obstacles[threat]}")


def _threat_models(
    asked: set[str], adds_all: bool, obstacles: dict[str, str], traits: Traits
) -> tuple[tuple[str, ...], dict[str, str]]:
    """Those to test, from the weakest attacker on, and why the others are not."""
    untested = dict(obstacles)
    if traits.answers == "labels" and "queries" not in asked:
        untested["queries"] = "The model gives no scores, so this attacker has only the labels."
    if not adds_all:
        untested = dict.fromkeys(INCLUDED.keys() - asked, _NOT_ASKED) | untested
    return tuple(name for name in INCLUDED if name not in untested), {n: untested[n] for n in INCLUDED if n in untested}
