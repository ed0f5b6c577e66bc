"""The attacks on an ensemble, at equal gradient cost."""

from collections.abc import Callable, Iterator
from typing import Annotated, Self

import numpy as np
from art.attacks import EvasionAttack
from pydantic import Field, model_validator

from art_vit.checks import check_choice
from art_vit.errors import UserError
from art_vit.estimators import Ensemble
from art_vit.evaluation import search_saga_weights
from art_vit.evaluation.ensembles import EnsembleOutcome, ensemble_attacks, judged_outcomes
from art_vit.evaluation.revisions import attacks_revision
from art_vit.runs.costs import Rates
from art_vit.studies.planning import Planner
from art_vit.studies.protocols import base
from art_vit.studies.protocols.base import Price, Pricing, Protocol, Shard
from art_vit.studies.records import Cell, Outcome, Stored, Target, Work, plain_target
from art_vit.studies.sections import Count, Radius, Section, Settings
from art_vit.studies.targets import Targets
from art_vit.threats import Ball

NO_ATTACK = "No attack"
_ARRAYS = ("members", "all_members", "majority", "consensus")
_WEIGHT_TRIALS = 10


class EnsembleAttacksSection(Section):
    _short = "ensemble"
    ensemble: str
    eps: Radius | None = None
    nb_gradients: Annotated[Count, Field(ge=2)] = 10
    nb_draws: Count = 1
    held_out: Annotated[int, Field(ge=0, strict=True)] = 0
    weights: list[float] | None = None

    @model_validator(mode="after")
    def _has_one_source_of_weights(self) -> Self:
        if self.held_out and self.weights:
            raise UserError(
                "Give either SAGA's `weights`, or a number of `held_out` images on which to search for them, but not "
                "both."
            )
        return self


class EnsembleWork(Work):
    weights: list[float] | None
    nb_gradients: int
    nb_draws: int


class EnsembleAttacks(Protocol[EnsembleAttacksSection, EnsembleWork]):
    kind = key = "ensemble_attacks"
    section = EnsembleAttacksSection
    order = 30
    averaged = _ARRAYS

    def check(self, section: EnsembleAttacksSection, study: Settings) -> None:
        base.check_has_radius(study, self.key, section.eps)
        check_choice("ensemble", section.ensemble, study.targets)

    def plan(self, planner: Planner) -> Iterator[Cell[EnsembleWork]]:
        for section in self.sections(planner.study):
            target = planner.target(section.ensemble)
            work = EnsembleWork(
                target=target,
                draws=planner.study.draws,
                eps=planner.change(target, section.eps)["eps"],
                weights=section.weights,
                nb_gradients=section.nb_gradients,
                nb_draws=section.nb_draws,
            )
            if "rule" not in work["target"]:
                raise UserError(f"{section.ensemble} is one model. `ensemble_attacks` needs an ensemble.")
            if section.held_out:
                work["weights"] = _searched_weights(planner, work, section.held_out)
            label = f"ensemble attacks with {section.nb_gradients} gradients"
            yield Cell(self.kind, section.ensemble, work, attack=label, radius=str(Ball(work["eps"])))

    def try_out(self, work: EnsembleWork, targets: Targets, study: Settings) -> None:
        base.built_change(work, targets)
        _attacks(work, targets, study.batch_size)

    def compute(self, work: EnsembleWork, shard: Shard) -> Outcome:
        outcomes = judged_outcomes(
            shard.targets.estimator(work["target"]),
            {NO_ATTACK: None, **_attacks(work, shard.targets, shard.batch_size)},
            shard.x,
            shard.task.labels,
            eps=work["eps"],
            draws=work["draws"],
            batch_size=shard.batch_size,
            seed=shard.seed,
        )
        columns = {name: np.stack([getattr(each, name).T for each in outcomes.values()], 1) for name in _ARRAYS}
        columns |= base.stacked_faults(each.faults for each in outcomes.values())
        return Outcome(columns, {"attacks": list(outcomes)})

    def read(self, stored: Stored[EnsembleWork]) -> dict[str, EnsembleOutcome]:
        return {
            attack: EnsembleOutcome(
                **{name: stored.columns[name][:, position].T for name in _ARRAYS},
                faults=base.faults_at(stored, position),
            )
            for position, attack in enumerate(stored.facts[0]["attacks"])
        }

    def void_reasons(self, value: dict[str, EnsembleOutcome]) -> list[str]:
        return [f"{attack}: {reason}" for attack, outcome in value.items() for reason in outcome.void]

    def price(self, work: EnsembleWork, pricing: Pricing) -> Price:
        # Each attack spends the same on each member, even one that attacks the members one by one.
        nb_attacks = len(_attacks(work, pricing.targets, pricing.batch_size))
        prices = []
        for member in work["target"]["members"]:
            alone: Target = {"members": [member]}
            gradients = nb_attacks * work["nb_gradients"] * pricing.passes(alone, work["nb_draws"])
            verdicts = (nb_attacks + 2) * pricing.passes(alone, work["draws"])
            prices.append(pricing.of(alone, gradients=gradients, verdicts=verdicts))
        return Price(*np.sum(prices, axis=0))

    def search_seconds(self, study: Settings, rates: Callable[[Target], Rates]) -> float:
        return sum(
            _WEIGHT_TRIALS * each.held_out * each.nb_gradients * each.nb_draws * rates(plain_target(model)).gradient
            for each in self.sections(study)
            for model in _parts_of(each.ensemble, study)
        )

    def revision(self, work: EnsembleWork) -> int:
        return super().revision(work) + attacks_revision(["MIM", "PGD", "SAGA", "BalancedSAGA", "Auto-SAGA", "ARC"])


def _parts_of(name: str, study: Settings) -> list[str]:
    """A saved ensemble is one of the study's models, and is timed whole."""
    return [member.model for member in study.ensembles[name].members] if name in study.ensembles else [name]


def member_names(cell: Cell[EnsembleWork]) -> list[str]:
    members = cell.work["target"]["members"]
    return ["+".join([member["model"], *(part["name"] for part in member["defences"])]) for member in members]


def named_members(attack: str, cell: Cell[EnsembleWork]) -> str:
    stem, found, index = attack.rpartition(" on member ")
    return f"{stem} on {member_names(cell)[int(index)]}" if found else attack


def _attacks(work: EnsembleWork, targets: Targets, batch_size: int) -> dict[str, EvasionAttack]:
    return ensemble_attacks(
        targets.estimator(work["target"]),
        work["eps"],
        nb_gradients=work["nb_gradients"],
        nb_draws=work["nb_draws"],
        weights=work["weights"],
        batch_size=batch_size,
    )


def _searched_weights(planner: Planner, work: EnsembleWork, held_out: int) -> list[float] | None:
    settings = {"eps": work["eps"], "max_iter": work["nb_gradients"], "nb_draws": work["nb_draws"]}

    def search(ensemble: Ensemble, x: np.ndarray, y: np.ndarray, batch_size: int) -> list[float]:
        return search_saga_weights(ensemble, x, y, batch_size=batch_size, **settings)

    if planner.tuner is None:
        return None
    return planner.tuner.on_held_out("weights", work["target"], held_out, settings, search)
