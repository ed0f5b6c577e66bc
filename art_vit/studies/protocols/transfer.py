"""The transfer matrix."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field

from art_vit.attacks.adapters.stock import declaration_of
from art_vit.checks import check_choice
from art_vit.estimators.ensemble import check_compatible
from art_vit.evaluation import Transfer, transfer_matrix
from art_vit.evaluation.revisions import attacks_revision
from art_vit.evaluation.transfer import DEFAULT_ATTACKS, transfer_attack, transfer_attacks
from art_vit.opening.description import listed
from art_vit.studies.attack_names import attack_name
from art_vit.studies.model_sources import copy_name
from art_vit.studies.planning import Planner
from art_vit.studies.protocols import base
from art_vit.studies.protocols.base import Price, Pricing, Protocol, Shard
from art_vit.studies.records import Cell, Outcome, Stored, Target, Work
from art_vit.studies.sections import Names, Radius, Section, Settings, Shape
from art_vit.studies.targets import Targets
from art_vit.threats import Ball

_ARRAYS = ("correct", "counted", "fooled")
_LABELS = ("names", "families", "attacks", "copied")


def _transferable(name: str) -> str:
    check_choice("attacks", attack_name(name), transfer_attacks())
    return attack_name(name)


AttackNames = Annotated[list[Annotated[str, AfterValidator(_transferable)]], BeforeValidator(listed)]


class TransferSection(Section):
    models: Names | None = None
    attacks: Annotated[AttackNames, Field(min_length=1)] = list(DEFAULT_ATTACKS)
    eps: Radius | None = None
    input_shape: Shape | None = None


class TransferWork(Work):
    models: dict[str, Target]
    order: list[str]
    copies: dict[str, Target]
    families: dict[str, str]
    attacks: list[str]


class TransferMatrix(Protocol[TransferSection, TransferWork]):
    kind = key = "transfer"
    section = TransferSection
    order = 20
    averaged = ("correct", "fooled")

    def check(self, section: TransferSection, study: Settings) -> None:
        base.check_has_radius(study, self.key, section.eps)
        study.check_targets(section.models)

    def plan(self, planner: Planner) -> Iterator[Cell[TransferWork]]:
        study = planner.study
        for section in self.sections(study):
            names = list(dict.fromkeys(section.models or study.models))
            singles = {name: study.models[name] for name in names if name in study.models}
            first = planner.target(names[0])
            eps = planner.change(first, section.eps)["eps"]
            if section.input_shape:
                first["input_shape"] = section.input_shape
            work = TransferWork(
                target=first,
                draws=study.draws,
                models={name: planner.target(name) for name in names},
                order=names,
                copies={name: planner.target(copy_name(name)) for name, each in singles.items() if each.second_copy},
                families={name: model.family for name, model in singles.items() if model.family},
                attacks=section.attacks,
                eps=eps,
            )
            label = f"transfer of {', '.join(section.attacks)}"
            yield Cell(self.kind, ", ".join(names), work, attack=label, radius=str(Ball(eps)))

    def try_out(self, work: TransferWork, targets: Targets, study: Settings) -> None:
        base.built_change(work, targets)
        check_compatible([targets.estimator(target) for target in _all_targets(work)])
        for source, name in itertools.product(work["models"].values(), work["attacks"]):
            transfer_attack(name, targets.estimator(source), work["eps"])

    def model_names(self, work: TransferWork) -> list[str]:
        return base.members_of(*_all_targets(work))

    def compute(self, work: TransferWork, shard: Shard) -> Outcome:
        found = transfer_matrix(
            {name: shard.targets.estimator(work["models"][name]) for name in work["order"]},
            shard.x,
            shard.task.labels,
            eps=work["eps"],
            copies={name: shard.targets.estimator(target) for name, target in work["copies"].items()},
            families=work["families"],
            attacks=work["attacks"],
            draws=work["draws"],
            batch_size=shard.batch_size,
            seed=shard.seed,
            verbose=False,
        )
        columns = {name: np.moveaxis(getattr(found, name), -1, 0) for name in _ARRAYS}
        columns |= base.stacked_faults(found.faults[pair] for pair in itertools.product(found.names, found.attacks))
        return Outcome(columns, {name: getattr(found, name) for name in _LABELS})

    def read(self, stored: Stored[TransferWork]) -> Transfer:
        parts: dict[str, Any] = {name: np.moveaxis(stored.columns[name], 0, -1) for name in _ARRAYS}
        parts |= {name: stored.facts[0][name] for name in _LABELS}
        pairs = itertools.product(parts["names"], parts["attacks"])
        return Transfer(**parts, faults={pair: base.faults_at(stored, i) for i, pair in enumerate(pairs)})

    def void_reasons(self, value: Transfer) -> list[str]:
        return [f"Crafted on {name}: {reason}" for name, reasons in value.void.items() for reason in reasons]

    def price(self, work: TransferWork, pricing: Pricing) -> Price | None:
        sources = work["models"].values()
        prices = []
        for source in sources:
            estimator = pricing.targets.estimator(source)
            gradients = 0.0
            for attack in (transfer_attack(name, estimator, work["eps"]) for name in work["attacks"]):
                cost = declaration_of(attack).cost
                if cost is None:
                    return None
                gradients += cost(attack).gradients
            verdicts = (1 + len(sources) * len(work["attacks"])) * pricing.passes(source, work["draws"])
            prices.append(pricing.of(source, gradients=gradients, verdicts=verdicts))
        return Price(*np.sum(prices, axis=0))

    def revision(self, work: TransferWork) -> int:
        return super().revision(work) + attacks_revision(work["attacks"])


def _all_targets(work: TransferWork) -> list[Target]:
    return [work["target"], *work["models"].values(), *work["copies"].values()]
