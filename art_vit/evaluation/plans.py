"""From a model and a user's settings to the threat models that are tested, and the attackers for each."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Self

import numpy as np
from art.estimators.classification import PyTorchClassifier

from art_vit.attacks.transfer.transfer_attack import Surrogates
from art_vit.errors import UserError
from art_vit.estimators import Ensemble
from art_vit.estimators.base import has_own_predict
from art_vit.estimators.inputs import checked_images
from art_vit.estimators.interface import Classifier
from art_vit.estimators.training import Images
from art_vit.estimators.traits import NB_OBSERVED, Traits, observe, why_only_queries
from art_vit.estimators.views import as_tensor_classifier
from art_vit.estimators.wrappers import ProvingClassifier
from art_vit.evaluation.attackers import LineUp, as_list, without_defences
from art_vit.evaluation.certifiers import why_no_proof
from art_vit.evaluation.effort import CHEAP, Attacker, Effort
from art_vit.evaluation.requirements import Requirement
from art_vit.evaluation.sampling import most_images
from art_vit.randomness import seeded
from art_vit.threats import THREAT_MODELS, Ball, Change, Constraint
from art_vit.threats.access import CLEAN, PROVED, UNDER_ATTACK, figure_name

QUERY_THREATS = THREAT_MODELS["surrogate"].included
# A short query attack gets one in so many of the queries.
_SHORT = 10
_OBSERVED_OF_A_WRAPPER = 2
_NOT_ASKED = "It was not among the threat models that were asked for."
_NO_SURROGATE = "It needs other models for the same task, and none was given as a surrogate."
_NO_SCORES = "The model gives no scores, so this attacker has only the labels."
_BETWEEN_THE_BOUNDS = (
    "Its figure lies above the proved one, and each query takes many passes through this model, so it is tested only "
    "if it is asked for."
)


class Stage(IntEnum):
    """How far a shard has got, from the cheapest figures on. Each stage includes those before it."""

    PROOF = 0
    GRADIENTS = 1
    QUERIES = 2


@dataclass(frozen=True)
class Plan:
    """The settings that decide a worst case, apart from the models and the images.

    :param threat_models: From the weakest attacker on.
    :param spares: Images that withstand sound gradient attacks may skip the long attacks of the query threat models.
    :param as_png: The examples are rounded to 8 bits before they are judged.
    :param proves: The model offers a proof against the change, so there is the figure `proved`.
    :param asks: Query attacks run, at least as a test for masked gradients.
    """

    change: Change
    threat_models: tuple[str, ...]
    effort: Effort
    seed: int
    spares: bool
    targeted: bool = False
    as_png: bool = False
    proves: bool = False
    asks: bool = True

    @property
    def figures(self) -> tuple[str, ...]:
        """The names of all but the clean one."""
        return (*self.threat_models, PROVED) if self.proves else self.threat_models


@dataclass
class Request:
    """What a user asks of `assess`, `audit` or a study. It is checked before the model is asked anything.

    :param threat_models: None for all that apply. Those that a requirement names are added.
    """

    estimator: Classifier
    change: Change
    effort: Effort
    seed: int
    threat_models: Sequence[str] | None = None
    requirements: Sequence[Requirement] = ()
    surrogates: Surrogates = ()
    undefended: PyTorchClassifier | None = None
    targeted: bool = False
    as_png: bool = False

    def __post_init__(self) -> None:
        named = self.threat_models
        if isinstance(named, str) or (named is not None and not named):
            raise UserError('`threat_models` must be a list of at least one, such as ["labels"].')
        self.estimator = _metered(self.estimator)
        self.surrogates = [_metered(each) for each in as_list(self.surrogates)]
        self.undefended = None if self.undefended is None else _metered(self.undefended)
        self.required = {each.figure for each in self.requirements} - {CLEAN}
        self.asked = {*(figure_name(each, choices=UNDER_ATTACK) for each in named or []), *self.required}
        for threat, is_given in {"surrogate": self.surrogates, "public_weights": self.undefended}.items():
            if named is not None and is_given and threat not in self.asked:
                raise UserError(f"Only the threat model {threat!r} uses that other model. Add it to `threat_models`.")
        for requirement in self.requirements:
            requirement.check_draws(self.effort.draws)
        self.as_png |= getattr(self.estimator, "quantised", False)
        Constraint.of(self.estimator, self.change).check_for_verdict(self.as_png)
        batch_size = min(self.effort.batch_size, most_images(self.estimator.input_shape))
        self.effort = replace(self.effort, batch_size=batch_size)
        self.line_up.of("labels", is_random=False)
        self.obstacles(why_only_queries(self.estimator))

    @property
    def line_up(self) -> LineUp:
        return LineUp(self.estimator, self.change, self.effort, self.targeted, self.surrogates, self.undefended)

    @property
    def needs_queries(self) -> bool:
        """A query attacker was asked for, or a requirement rests on attacks, which masked gradients must not pass."""
        return bool(self.surrogates or self.asked & set(QUERY_THREATS) or self.required - {PROVED})

    def obstacles(self, why_no_gradients: str) -> dict[str, str]:
        """Why each threat model that cannot be tested cannot. One that was asked for is refused."""
        found = {} if self.surrogates else {"surrogate": _NO_SURROGATE}
        if why_no_gradients:
            found["white_box"] = why_no_gradients
        if self.undefended is None and why_no_gradients:
            found["public_weights"] = why_no_gradients
        elif self.undefended is None:
            try:
                without_defences(self.estimator)
            except UserError as error:
                found["public_weights"] = str(error)
        if not isinstance(self.change, Ball):
            lacking = [name for name in THREAT_MODELS if name not in found and not self.line_up.of(name, False)]
            found |= dict.fromkeys(lacking, f"{type(self.change).__name__} has no attack for this attacker.")
        for threat in sorted(self.asked & found.keys()):
            raise UserError(f"The threat model {threat!r} cannot be tested. {found[threat]}")
        if PROVED in self.asked and (reason := why_no_proof(self.estimator, self.change)):
            raise UserError(f"Nothing can be proved against {self.change}. {reason}")
        if len(found) == len(THREAT_MODELS):
            raise UserError(f"{type(self.change).__name__} has no attack that suits this model.")
        return found


@dataclass
class Setup:
    """All that a worst case needs, apart from the images.

    :param untested: For each threat model that is not in the plan, the reason.
    """

    estimator: Classifier
    surrogates: Sequence[PyTorchClassifier]
    undefended: PyTorchClassifier | None
    traits: Traits
    plan: Plan
    untested: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, request: Request, x: np.ndarray | Images, labels: np.ndarray, order: np.ndarray) -> Self:
        """Observe the model on the first images of `order`, and plan accordingly."""
        model = request.estimator
        # A wrapper with a proof has examined the model inside already, and each of its answers takes many passes.
        first = order[: _OBSERVED_OF_A_WRAPPER if isinstance(model, ProvingClassifier) else NB_OBSERVED]
        images = checked_images(model, x[first])
        Constraint.of(model, request.change).check_units(images)
        with seeded(request.seed, "observation"):
            traits = observe(model, images)
        return cls.planned(request, traits)

    @classmethod
    def planned(cls, request: Request, traits: Traits) -> Self:
        """The plan for a model with these traits."""
        model = request.estimator
        untested = request.obstacles(traits.why_no_gradients)
        if traits.answers == "labels" and "queries" not in request.asked:
            untested.setdefault("queries", _NO_SCORES)
        if request.threat_models is not None:
            untested = dict.fromkeys(THREAT_MODELS.keys() - request.asked, _NOT_ASKED) | untested
        no_proof = why_no_proof(model, request.change)
        if no_proof and isinstance(model, ProvingClassifier):
            untested[PROVED] = no_proof
        asks = bool(no_proof or not traits.has_gradients or request.needs_queries)
        if not asks:
            untested = dict.fromkeys(QUERY_THREATS, _BETWEEN_THE_BOUNDS) | untested
        threats = tuple(name for name in THREAT_MODELS if name not in untested)
        # A requirement on queries rests on attacks that were run, and never on an inference from the gradients.
        spares = request.required.isdisjoint(QUERY_THREATS) and _has_shortcuts(request.change, request.effort)
        plan = Plan(request.change, threats, request.effort, request.seed, spares, request.targeted, request.as_png)
        plan = replace(plan, proves=not no_proof, asks=asks)
        reasons = {name: untested[name] for name in UNDER_ATTACK if name in untested}
        return cls(model, request.surrogates, request.undefended, traits, plan, reasons)

    @property
    def stages(self) -> list[Stage]:
        """Those that add a figure. The first adds the clean one too."""
        proves = self.plan.proves
        adds = proves, bool(self.early_threats) or not proves, bool(self.query_threats)
        return [stage for stage in Stage if adds[stage]]

    def threats_at(self, stage: Stage) -> Sequence[str]:
        """The threat models whose figures are known after this stage."""
        return ((), self.early_threats, self.plan.threat_models)[stage]

    @cached_property
    def weights_tell_all(self) -> bool:
        """With no defence to take off, whoever has the weights has the model."""
        if self.undefended is not None or "public_weights" not in self.plan.threat_models:
            return False
        has_defences = _nb_defences(self.estimator) != _nb_defences(without_defences(self.estimator))
        return not has_defences and bool(self.attackers("white_box"))

    def amounts_to(self, threat: str) -> str:
        return "white_box" if threat == "public_weights" and self.weights_tell_all else threat

    def included(self, threat: str) -> list[str]:
        """The threat models whose examples count for this one."""
        return THREAT_MODELS[self.amounts_to(threat)].included

    @cached_property
    def gradient_threats(self) -> list[str]:
        """The threat models that need gradient attacks. `white_box` is added when it can save queries."""
        asked = set(map(self.amounts_to, self.plan.threat_models))
        if self.plan.spares and asked & set(QUERY_THREATS) and self.traits.has_gradients:
            # A model that the gradient attacks refuse can still be queried.
            with suppress(UserError):
                self.attackers("white_box")
                asked.add("white_box")
        return [threat for threat in ("public_weights", "white_box") if threat in asked]

    @property
    def query_threats(self) -> list[str]:
        return [threat for threat in QUERY_THREATS if threat in self.plan.threat_models]

    @property
    def early_threats(self) -> list[str]:
        """The threat models whose figures are known before the long query attacks have run."""
        return [threat for threat in self.plan.threat_models if threat not in QUERY_THREATS]

    @property
    def has_shortcuts(self) -> bool:
        return self.plan.asks and _has_shortcuts(self.plan.change, self.plan.effort)

    def attackers(self, threat: str, is_random: bool | None = None) -> list[Attacker]:
        """The threat model's own. By default the model is as random as it was observed to be."""
        key = threat, self.traits.is_random if is_random is None else is_random
        if key not in self._built:
            plan = self.plan
            line_up = LineUp(self.estimator, plan.change, plan.effort, plan.targeted, self.surrogates, self.undefended)
            self._built[key] = line_up.of(*key)
        return self._built[key]

    def query_attackers(self, threat: str, is_random: bool) -> list[Attacker]:
        """The threat model's own, and those of the weaker ones that are not tested themselves.

        `white_box` gets the first or main ones of each in any case, since they show up gradients that mislead.
        """
        tested = () if threat == "white_box" else self.plan.threat_models
        found = []
        for source in ("queries", "surrogate", "labels") if self.plan.asks else ():
            is_borrowed = source != threat
            if is_borrowed and (source not in self.included(threat) or source in tested):
                continue
            if (is_borrowed and source == "surrogate") or (source == "queries" and self.traits.answers == "labels"):
                continue
            own = self.attackers(source, is_random)
            if is_borrowed and source == "labels" and self.traits.answers == "scores" and self.has_shortcuts:
                own = [each._replace(is_main=False) for each in own]
            found += [each for each in own if each.is_main or threat != "white_box" or each is own[0]]
        return found

    def short_query_attacker(self, is_random: bool) -> Attacker:
        """The test for masked gradients, on images that would otherwise skip the long query attacks."""
        first = self.attackers("labels" if self.traits.answers == "labels" else "queries", is_random)[0]
        attack = copy.copy(first.attack)
        attack.set_params(max_queries=max(1, self.plan.effort.max_queries // _SHORT))
        return first._replace(name=f"{first.name}, briefly", attack=attack)

    def everyone(self, is_random: bool | None = None) -> list[Attacker]:
        """Each attacker of the plan once."""
        is_random = self.traits.is_random if is_random is None else is_random
        found = [each for threat in self.gradient_threats for each in self.attackers(threat)]
        found += [each for threat in self.query_threats for each in self.query_attackers(threat, is_random)]
        return list({(each.threat, each.name): each for each in found}.values())

    @cached_property
    def _built(self) -> dict[tuple[str, bool], list[Attacker]]:
        return {}


def _has_shortcuts(change: Change, effort: Effort) -> bool:
    """With few queries, finding out which images may skip them costs as much as attacking all."""
    return isinstance(change, Ball) and effort.max_queries >= CHEAP


def _metered(estimator: Classifier) -> Classifier:
    """ART's attacks call a stock estimator directly, where no limit could stop them."""
    if has_own_predict(estimator):
        return estimator
    view = as_tensor_classifier(estimator)
    for name in ("quantised", "class_names"):
        if view is not estimator and hasattr(estimator, name):
            setattr(view, name, getattr(estimator, name))
    return view


def _nb_defences(estimator: Classifier) -> int:
    if isinstance(estimator, ProvingClassifier):
        return 1 + _nb_defences(estimator.estimator)
    if isinstance(estimator, Ensemble):
        own = len(estimator.preprocessing_defences or []) + len(estimator.postprocessing_defences or [])
        return own + sum(map(_nb_defences, estimator.members))
    return len(getattr(estimator, "defences", []))
