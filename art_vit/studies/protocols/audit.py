"""The audit: attackers who know the defence, under each threat model."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, NotRequired, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from art_vit.attacks.adapters.stock import declaration_of
from art_vit.checks import check_choice
from art_vit.errors import UserError
from art_vit.evaluation import Audit, Evaluation, audit
from art_vit.evaluation.attackers import ALL_THREAT_MODELS, DEFAULT_THREAT_MODELS, attackers_of
from art_vit.evaluation.audits import ThreatModelResult
from art_vit.evaluation.faults import FAULT_COLUMNS, void_reasons
from art_vit.evaluation.sanity import model_warnings
from art_vit.studies.planning import Planner, radius_label
from art_vit.studies.protocols import base
from art_vit.studies.protocols.base import Price, Pricing, Protocol, Shard
from art_vit.studies.records import Cell, Outcome, Stored, Work
from art_vit.studies.sections import Count, DefenceSection, Fraction, Member, Names, Radius, Settings, listed, one_of
from art_vit.studies.targets import Targets
from art_vit.threats.geometry import norm_order

_COLUMNS = ("clean_correct", "held", "distance", "valid", "target", "target_hit", *FAULT_COLUMNS)
ThreatNames = Annotated[list[Annotated[str, one_of(*ALL_THREAT_MODELS)]], BeforeValidator(listed), Field(min_length=1)]


class AuditSection(Member):
    max_drop: Fraction | None = None
    eps: Radius | None = None
    norm: Annotated[str, BeforeValidator(lambda norm: f"{norm_order(norm):g}"), one_of("inf", "2")] = "inf"
    target: Annotated[int, Field(strict=True)] | str | None = None
    max_queries: Count | None = None
    threat_models: ThreatNames = list(DEFAULT_THREAT_MODELS)
    surrogates: Names | None = None
    max_iter: Count = 20
    nb_gradients: Count = 20

    @property
    def defence_section(self) -> DefenceSection:
        return DefenceSection(name=self.defence, max_drop=self.max_drop)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        _ = self.defence_section
        if self.surrogates and "surrogate" not in self.threat_models:
            raise UserError('Only the threat model "surrogate" uses `surrogates`. Add it to `threat_models`.')
        return self


class AuditWork(Work):
    eps: float
    max_queries: int
    threat_models: list[str]
    max_iter: int
    nb_gradients: int
    norm: NotRequired[str]
    target_class: NotRequired[int]
    surrogates: NotRequired[list[str]]


class Audits(Protocol[AuditSection, AuditWork]):
    kind = "audit"
    key = "audits"
    section = AuditSection
    order = 40

    def check(self, section: AuditSection, study: Settings) -> None:
        study.check_targets([section.model])
        for name in section.surrogates or []:
            check_choice("surrogates", name, study.models)

    def plan(self, planner: Planner) -> Iterator[Cell[Any]]:
        study = planner.study
        for section in self.sections(study):
            for setting in planner.settings(section.model, section.defence_section):
                norm = float(section.norm)
                work = AuditWork(
                    target=setting.target,
                    draws=study.draws,
                    eps=section.eps or planner.default_radius(setting.target, norm),
                    max_queries=section.max_queries or study.max_queries,
                    threat_models=section.threat_models,
                    max_iter=section.max_iter,
                    nb_gradients=section.nb_gradients,
                )
                label = f"audit with {work['max_queries']} queries"
                if norm != math.inf:
                    work["norm"] = section.norm
                if section.target is not None:
                    work["target_class"] = planner.class_index(section.target)
                    label = f"{label} for {section.target}"
                if "surrogate" in section.threat_models:
                    work["surrogates"] = section.surrogates or planner.other_models(setting.target)
                yield planner.clean_cell(setting)
                names = setting.series, setting.strength, label, radius_label(work["eps"], norm)
                yield Cell(self.kind, section.model, work, *names)

    def try_out(self, work: AuditWork, targets: Targets, study: Settings) -> None:
        if "norm" not in work:
            base.check_radius(work["eps"])
        _attacks(work, targets)

    def model_names(self, work: AuditWork) -> list[str]:
        return [*super().model_names(work), *work.get("surrogates", [])]

    def compute(self, work: AuditWork, shard: Shard) -> Outcome:
        estimator = shard.targets.estimator(work["target"])
        found = audit(
            estimator,
            shard.x,
            shard.task.labels,
            targets=np.full(len(shard.x), work["target_class"]) if "target_class" in work else None,
            threat_models=work["threat_models"],
            draws=work["draws"],
            batch_size=shard.batch_size,
            seed=shard.seed,
            verbose=False,
            **_means(work, shard.targets),
        )
        pairs = [(threat, name) for threat, result in found.threat_models.items() for name in result.attacks]
        records = [found[threat].attacks[name].records for threat, name in pairs]
        columns = {name: np.stack([each[name] for each in records], 1) for name in _COLUMNS if name in records[0]}
        columns["selection"] = np.stack([found[threat].selection[name] for threat, name in pairs], 1)
        return Outcome(
            columns,
            {
                "attacks": pairs,
                "leave_radius": {threat: result.leave_radius for threat, result in found.threat_models.items()},
                "warnings": model_warnings(estimator, shard.x) if shard.task.number == 0 else [],
            },
        )

    def read(self, stored: Stored[AuditWork]) -> Audit:
        work = stored.cell.work
        facts = stored.facts[0]
        leave_radius = facts.get("leave_radius", {})
        threats = {name: ThreatModelResult({}, {}, leave_radius.get(name, [])) for name in work["threat_models"]}
        for position, (threat, attack) in enumerate(facts["attacks"]):
            records = {name: each[:, position] if each.ndim > 1 else each for name, each in stored.columns.items()}
            threats[threat].selection[attack] = records.pop("selection")
            threats[threat].attacks[attack] = Evaluation(
                records, work["eps"], float(work.get("norm", "inf")), work["draws"], void=void_reasons(records)
            )
        return Audit.of(threats, work["max_queries"], stored.nb_classes)

    def void_reasons(self, value: Audit) -> list[str]:
        return [reason for threat in value.threat_models.values() for reason in threat.worst_case.void]

    def price(self, work: AuditWork, pricing: Pricing) -> Price | None:
        queries = 0.0
        gradients = 0.0
        attacks = _attacks(work, pricing.targets)
        for threat, attack in attacks:
            cost = declaration_of(attack).cost
            if cost is None:
                return None
            averages = threat == "white_box" and "eot_iter" not in getattr(attack, "options", {})
            draws = pricing.passes(work["target"], work["nb_gradients"]) if averages else 1
            queries = queries + cost(attack).queries
            gradients = gradients + cost(attack).gradients * draws
        verdicts = 4 * len(attacks) * pricing.passes(work["target"], work["draws"])
        return pricing.of(work["target"], queries=queries, gradients=gradients, verdicts=verdicts)


def _means(work: AuditWork, targets: Targets) -> dict[str, Any]:
    """What the attackers have, as `audit` and `attackers_of` take it."""
    return {
        "eps": work["eps"],
        "norm": float(work.get("norm", "inf")),
        "max_queries": work["max_queries"],
        "max_iter": work["max_iter"],
        "nb_gradients": work["nb_gradients"],
        "surrogates": [targets.plain(name) for name in work.get("surrogates", [])],
    }


def _attacks(work: AuditWork, targets: Targets) -> list[tuple[str, Any]]:
    estimator = targets.estimator(work["target"])
    means = _means(work, targets)
    return [
        (threat, attack)
        for threat in work["threat_models"]
        for attack in attackers_of(threat, estimator, targeted="target_class" in work, **means).values()
    ]
