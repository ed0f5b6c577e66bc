"""Which of the audit's attackers an assessment sends first, and which it only tries on a few images."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from art.attacks import EvasionAttack
from art.estimators.classification import PyTorchClassifier

from art_vit.assessment.observation import Traits
from art_vit.attacks import QueryAttack
from art_vit.attacks.adapters.stock import declaration_of
from art_vit.estimators import Ensemble, GradientAveraging
from art_vit.estimators.interface import Classifier
from art_vit.evaluation.attackers import PLAIN_SQUARE, RIVALS, attackers_of, without_defences

# For each threat model, those whose examples its attacker could make too.
INCLUDED = {
    "labels": ("labels",),
    "queries": ("labels", "queries"),
    "surrogate": ("labels", "queries", "surrogate"),
    "public_weights": ("public_weights",),
    "white_box": ("labels", "queries", "surrogate", "public_weights", "white_box"),
}
QUERY_THREATS = INCLUDED["surrogate"]
_REREADING = "Square, re-reading and pushing on"
# These attack every image that stands, in this order: on a model that repeats its answers, and on a random one.
_LEADS = {
    "labels": (("RayS", "GeoDA", "LabelRegression"), ("LabelRegression",)),
    "queries": ((PLAIN_SQUARE, "ScoreRegression"), ("ScoreRegression",)),
    "surrogate": (("BalancedSAGA", "PGD", "GFCS"), ("BalancedSAGA", "PGD", "GFCS")),
    "public_weights": (("BalancedSAGA", "PGD"), ("BalancedSAGA", "PGD")),
    "white_box": (("BalancedSAGA", RIVALS, "PGD", "APGD-CE", "APGD-DLR"), ("BalancedSAGA",)),
}
# These differ from a lead only in ways that matter on the other kind of model.
_POINTLESS = (
    ("Square, averaging 4 and pushing on", "NES, probes of 3ε on a coarse grid", _REREADING),
    (PLAIN_SQUARE, _REREADING),
)
_FEW_GRADIENTS = 2
_BRIEF = 10
# With fewer queries than this, finding out which images to spare costs as much as attacking them.
_WORTH_SCOUTING = 200


@dataclass(frozen=True)
class Plan:
    """The arguments of `assess` that decide its figures.

    :param spares: Images that withstand gradient attacks may be spared most query attacks.
    """

    eps: float
    norm: float
    threat_models: tuple[str, ...]
    max_queries: int
    max_iter: int
    nb_gradients: int
    draws: int
    batch_size: int
    seed: int
    spares: bool


class Attacker(NamedTuple):
    """`threat` is the threat model that its examples belong to."""

    threat: str
    name: str
    attack: EvasionAttack
    leads: bool

    @property
    def cost(self) -> tuple[float, float]:
        """The most queries and gradients that one image takes."""
        declared = declaration_of(self.attack).cost
        estimator = self.attack.estimator
        queries, gradients = declared(self.attack) if declared else (0, 0)
        draws = estimator.model.nb_draws if isinstance(estimator, GradientAveraging) else 1
        return queries, gradients * getattr(self.attack, "nb_draws", draws)


@dataclass
class Setup:
    """All that a worker needs, apart from the images."""

    estimator: Classifier
    surrogates: Sequence[PyTorchClassifier]
    undefended: PyTorchClassifier | None
    traits: Traits
    plan: Plan

    @cached_property
    def weights_tell_all(self) -> bool:
        """With no defence to take off, whoever has the weights has the model."""
        if self.undefended is not None or "public_weights" not in self.plan.threat_models:
            return False
        return _nb_defences(self.estimator) == _nb_defences(without_defences(self.estimator))

    def included(self, threat: str) -> tuple[str, ...]:
        return INCLUDED["white_box" if threat == "public_weights" and self.weights_tell_all else threat]

    @cached_property
    def gradient_threats(self) -> list[str]:
        """Those that are attacked with the model's own weights, whether they were asked for or only scout."""
        asked = set(self.plan.threat_models)
        if "public_weights" in asked and self.weights_tell_all:
            asked = asked - {"public_weights"} | {"white_box"}
        pays = self.plan.spares and self.plan.max_queries >= _WORTH_SCOUTING and asked & set(QUERY_THREATS)
        if pays and self.traits.has_gradients:
            # A model that the gradient attacks refuse can still be queried.
            with suppress(ValueError):
                self._attackers("white_box")
                asked.add("white_box")
        return [threat for threat in ("public_weights", "white_box") if threat in asked]

    @cached_property
    def query_threats(self) -> list[str]:
        """A white-box figure needs queries too: they show up gradients that mislead."""
        asked = [threat for threat in QUERY_THREATS if threat in self.plan.threat_models]
        return asked + ["white_box"] * ("white_box" in self.gradient_threats and self.wants_white_box)

    @property
    def wants_white_box(self) -> bool:
        return any("white_box" in self.included(threat) for threat in self.plan.threat_models)

    def with_gradients(self, threat: str) -> list[Attacker]:
        """On a random model a first round averages few gradients, and only the images that stand get them all."""
        is_random = self.traits.is_random and threat == "white_box"
        found = self._attackers(threat)
        lineup = _lineup(threat, found, is_random)
        if is_random and self.plan.nb_gradients > 2 * _FEW_GRADIENTS:
            name = lineup[0].name
            attack = self._attackers(threat, _FEW_GRADIENTS)[lineup[0].name]
            return [Attacker(threat, f"{name}, few draws", attack, True), *lineup]
        return lineup

    def with_queries(self, threat: str, is_random: bool) -> list[Attacker]:
        """The threat model's own attackers, and those of the weaker ones that were not asked for themselves."""
        lineup = []
        has_scores = self.traits.answers != "labels"
        for source in ("queries", "surrogate", "labels"):
            is_done_already = source != threat and source in self.plan.threat_models
            if source not in INCLUDED[threat] or is_done_already or (source == "queries" and not has_scores):
                continue
            if source == "surrogate" and threat != source:
                continue
            own = _lineup(source, self._attackers(source), is_random)
            if source == "surrogate":
                own = [each for each in own if each.name not in (PLAIN_SQUARE, "ScoreRegression")]
            if source == "labels" != threat and self.traits.answers == "scores":
                own = [each._replace(leads=False) for each in own]
            lineup += own if source == threat or threat != "white_box" else [each for each in own if each.leads]
        return lineup

    def briefly(self, is_random: bool) -> Attacker:
        """A short query attack, for the images that are spared the long ones."""
        threat = "labels" if self.traits.answers == "labels" else "queries"
        first = _lineup(threat, self._attackers(threat), is_random)[0]
        attack = copy.copy(first.attack)
        attack.set_params(max_queries=max(1, self.plan.max_queries // _BRIEF))
        return first._replace(name=f"{first.name}, briefly", attack=attack)

    def everyone(self) -> list[Attacker]:
        found = [each for threat in self.gradient_threats for each in self.with_gradients(threat)]
        found += [each for threat in self.query_threats for each in self.with_queries(threat, self.traits.is_random)]
        return list({(each.threat, each.name): each for each in found}.values())

    @cached_property
    def _built(self) -> dict[tuple[str, int], dict[str, EvasionAttack]]:
        return {}

    def _attackers(self, threat: str, nb_gradients: int | None = None) -> dict[str, EvasionAttack]:
        plan = self.plan
        key = threat, nb_gradients or plan.nb_gradients
        if key not in self._built:
            self._built[key] = attackers_of(
                threat,
                self.estimator,
                eps=plan.eps,
                norm=plan.norm,
                max_queries=plan.max_queries,
                surrogates=self.surrogates,
                undefended=self.undefended,
                max_iter=plan.max_iter,
                nb_gradients=key[1],
                batch_size=plan.batch_size,
            )
        return self._built[key]


def _lineup(threat: str, attacks: dict[str, EvasionAttack], is_random: bool) -> list[Attacker]:
    leads = [name for name in _LEADS[threat][is_random] if name in attacks] or list(attacks)[:1]
    pointless = set(_POINTLESS[is_random])
    if getattr(attacks.get(_REREADING), "aaa_period", None):
        # Plain Square follows AAA's bent scores away from the boundary.
        leads = [_REREADING if name == PLAIN_SQUARE else name for name in leads]
        pointless = {*pointless, PLAIN_SQUARE}
    names = [*leads, *(name for name in attacks if name not in leads and name not in pointless)]
    return [Attacker(threat, name, _for_model(attacks[name], is_random), name in leads) for name in names]


def _for_model(attack: EvasionAttack, is_random: bool) -> EvasionAttack:
    """Where no draw can undo a wrong answer, there is no need to push far past it."""
    if is_random or not isinstance(attack, QueryAttack) or not getattr(attack, "margin", 0):
        return attack
    attack = copy.copy(attack)
    attack.set_params(margin=0.01)
    return attack


def _nb_defences(estimator: Classifier) -> int:
    if isinstance(estimator, Ensemble):
        own = len(estimator.preprocessing_defences or []) + len(estimator.postprocessing_defences or [])
        return own + sum(map(_nb_defences, estimator.members))
    return len(getattr(estimator, "defences", []))
