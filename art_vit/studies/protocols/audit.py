"""The worst case under each threat model: as a full audit, as the attack "audit", and under a requirement."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, NotRequired, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from art_vit.attacks.declaration import ATTACKS
from art_vit.checks import check_choice
from art_vit.errors import UserError
from art_vit.estimators.traits import Traits, why_only_queries
from art_vit.estimators.views import Answers
from art_vit.evaluation import Audit
from art_vit.evaluation.audits import audit_records
from art_vit.evaluation.effort import Attacker, Effort
from art_vit.evaluation.plans import Request, Setup
from art_vit.evaluation.requirements import Requirement, parse_requirements
from art_vit.evaluation.revisions import CASCADE_REVISION, attacks_revision
from art_vit.evaluation.worst_case import Columns, ThreatFigure, per_image
from art_vit.opening import plug_ins
from art_vit.opening.description import listed
from art_vit.studies.examples import best_example
from art_vit.studies.planning import DefendedTarget, Planner, count_settings, labelled
from art_vit.studies.protocols import base
from art_vit.studies.protocols.attack import named_in
from art_vit.studies.protocols.attack_section import AWARE
from art_vit.studies.protocols.attack_work import is_untargeted, threat_of
from art_vit.studies.protocols.base import PROTOCOLS, Price, Pricing, Protocol, Shard
from art_vit.studies.records import NO_DEFENCE, Cell, Outcome, Stored, Work, plain_target
from art_vit.studies.sections import Count, DefenceSection, Fraction, Member, Names, Radius, Settings, one_of
from art_vit.studies.targets import Targets
from art_vit.threats import THREAT_MODELS, Goal
from art_vit.threats.access import CLEAN, UNDER_ATTACK, figure_name
from art_vit.threats.geometry import norm_order

ThreatName = Annotated[str, AfterValidator(lambda name: figure_name(name, choices=UNDER_ATTACK))]
ThreatNames = Annotated[list[ThreatName], BeforeValidator(listed), Field(min_length=1)]
_USUAL = Effort()


class AuditSection(Member):
    max_drop: Fraction | None = None
    eps: Radius | None = None
    sticker: Count | None = None
    norm: Annotated[str, BeforeValidator(lambda norm: f"{norm_order(norm):g}"), one_of("inf", "2")] = "inf"
    target: Annotated[int, Field(strict=True)] | str | None = None
    max_queries: Count | None = None
    threat_models: ThreatNames | None = None
    surrogates: Names | None = None
    max_iter: Count = _USUAL.max_iter
    nb_gradients: Count = _USUAL.nb_gradients

    @property
    def defence_section(self) -> DefenceSection:
        return DefenceSection(name=self.defence, max_drop=self.max_drop)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        _ = self.defence_section
        if self.surrogates and "surrogate" not in (self.threat_models or ["surrogate"]):
            raise UserError('Only the threat model "surrogate" uses `surrogates`. Add it to `threat_models`.')
        return self


class AuditWork(Work):
    """`threat_models` is None for all that apply. `required` has those that the study's requirements rest on."""

    max_queries: int
    threat_models: list[str] | None
    max_iter: int
    nb_gradients: int
    required: NotRequired[list[str]]
    target_class: NotRequired[int]
    surrogates: NotRequired[list[str]]


class Audits(Protocol[AuditSection, AuditWork]):
    kind = "audit"
    key = "audits"
    section = AuditSection
    order = 40
    image_set = "assessed"
    every_attack = True

    def check(self, section: AuditSection, study: Settings) -> None:
        study.check_targets([section.model])
        for name in section.surrogates or []:
            check_choice("surrogates", name, study.models)

    def plan(self, planner: Planner) -> Iterator[Cell[Any]]:
        for section in self.sections(planner.study):
            own = section.model_dump(include={"max_queries", "max_iter", "nb_gradients", "threat_models", "surrogates"})
            label = f"audit with {section.max_queries or planner.study.max_queries} queries"
            for setting in planner.settings(section.model, section.defence_section):
                change = planner.change(setting.target, section.eps, section.sticker, float(section.norm))
                if section.norm != "inf" and "norm" not in change:
                    raise UserError("An audit's `norm` is that of a radius. Give it an `eps`, or remove `norm`.")
                yield planner.clean_cell(setting)
                yield self._cell(planner, setting, change, label, section.target, own)

    def _cell(
        self,
        planner: Planner,
        setting: DefendedTarget,
        change: Mapping[str, Any],
        label: str,
        target: int | str | None,
        own: Mapping[str, Any],
    ) -> Cell[Any]:
        study = planner.study
        work: Any = {"target": setting.target, "draws": study.draws, "max_queries": study.max_queries, **change}
        work |= {"threat_models": None, "max_iter": _USUAL.max_iter, "nb_gradients": _USUAL.nb_gradients}
        work |= {key: value for key, value in own.items() if value}
        if target is not None:
            work["target_class"] = planner.class_index(target)
            label = f"{label} for {target}"
        if "surrogate" in [*(work["threat_models"] or []), *work.get("required", [])]:
            work["surrogates"] = work.get("surrogates") or planner.other_models(setting.target)
        names = setting.series, setting.strength, label, str(base.stored_change(work))
        return Cell(self.kind, setting.model, work, *names)

    def try_out(self, work: AuditWork, targets: Targets, study: Settings) -> None:
        _attackers(_request(work, targets, study.batch_size))

    def model_names(self, work: AuditWork) -> list[str]:
        return [*super().model_names(work), *work.get("surrogates", [])]

    def key_parts(self, work: AuditWork, targets: Targets, study: Settings) -> tuple[Mapping[str, Any], str | None]:
        return work, None if self.every_attack else study.save

    def compute(self, work: AuditWork, shard: Shard) -> Outcome:
        save = "none" if self.every_attack else shard.save
        request = _request(work, shard.targets, shard.batch_size, shard.study_seed, as_png=save == "png")
        x = base.as_saved(shard.x, save)
        goal = Goal(shard.task.labels, np.full(len(x), work["target_class"]) if "target_class" in work else None)
        setup = Setup.of(request, x, goal.labels, np.arange(len(x)))
        records = audit_records(setup, x, goal, self.every_attack)
        columns = {name: values for name, values in per_image([records]).items() if not name.endswith("x_adv")}
        outcome = Outcome(columns, {"is_random": bool(records["is_random"]), "untested": setup.untested})
        if not setup.plan.threat_models:  # A proof alone makes no example.
            return outcome
        weakest, strongest = (setup.plan.threat_models[index] for index in (0, -1))
        if save != "none":
            outcome.x_adv = records[f"{strongest} x_adv"]
        if shard.task.number == 0 and not self.every_attack:
            shown = ThreatFigure.of(weakest, columns, request.change, work["draws"])
            shown.x_adv = records[f"{weakest} x_adv"]
            outcome.example = best_example(request.estimator, x, shard.task.indices, shown)
        return outcome

    def read(self, stored: Stored[AuditWork]) -> Audit:
        work = stored.cell.work
        columns = _migrated(stored) if "selection" in stored.columns else stored.columns
        threats = [name for name in THREAT_MODELS if f"{name} held" in columns]
        effort = Effort(work["max_queries"], draws=work["draws"])
        return Audit.of(columns, threats, base.stored_change(work), effort, stored.nb_classes)

    def void_reasons(self, value: Audit) -> list[str]:
        return [reason for threat in value.threat_models.values() for reason in threat.worst_case.void]

    def price(self, work: AuditWork, pricing: Pricing) -> Price | None:
        attackers = _attackers(_request(work, pricing.targets, pricing.batch_size))
        attackers = [each for each in attackers if self.every_attack or each.is_main]
        if not attackers:  # A proof alone stops early, at a point that cannot be told beforehand.
            return None
        queries = sum(each.cost[0] for each in attackers)
        on_target = sum(each.cost[1] for each in attackers if each.threat != "surrogate")
        on_others = sum(each.cost[1] for each in attackers if each.threat == "surrogate")
        verdicts = 2 * len(attackers) * pricing.passes(work["target"], work["draws"])
        prices = [pricing.of(work["target"], queries=queries, gradients=on_target, verdicts=verdicts)]
        prices += [pricing.of(plain_target(name), gradients=on_others) for name in work.get("surrogates", [])]
        return Price(*np.sum(prices, axis=0))

    def revision(self, work: AuditWork) -> int:
        return super().revision(work) + CASCADE_REVISION + attacks_revision(ATTACKS)


class WorstCases(Audits):
    """What `assess` computes. The attack "audit" asks for it, and so does any requirement."""

    kind = "worst_case"
    key = ""
    order = 12
    every_attack = False

    def count(self, study: Settings) -> int:
        sections = [each for each in PROTOCOLS["attack"].sections(study) if each.name == AWARE]
        return sum(count_settings(study, model) * len(each.sizes) for each in sections for model in study.targets)

    def plan(self, planner: Planner) -> Iterator[Cell[Any]]:
        cells = {str(cell): cell for cell in self._listed(planner)}
        for setting, change, required in _gates(planner):
            gate = self._cell(planner, setting, change, AWARE, None, {"required": required})
            if str(gate) not in cells:
                gate.work["threat_models"] = required
            cells[str(gate)] = gate
        yield from cells.values()

    def _listed(self, planner: Planner) -> Iterator[Cell[Any]]:
        study = planner.study
        for section in PROTOCOLS["attack"].sections(study):
            own = section.model_dump(include={"nb_gradients"}, exclude_defaults=True)
            for model in (section.models or study.targets) if section.name == AWARE else []:
                for setting in planner.all_settings(model):
                    for size in section.sizes:
                        change = planner.change(setting.target, *size)
                        yield self._cell(planner, setting, change, labelled(AWARE, own), section.target, own)


def _gates(planner: Planner) -> Iterator[tuple[DefendedTarget, Mapping[str, Any], list[str]]]:
    """Each setting that must meet the requirements, at the study's radius and at any other that it is attacked at."""
    study = planner.study
    figures = [name for name in UNDER_ATTACK if name in {each.figure for each in parse_requirements(study.require)}]
    if not figures:
        return
    cells = [cell for kind in ("attack", "audit", CLEAN) for cell in PROTOCOLS[kind].plan(planner)]
    cells += WorstCases()._listed(planner)
    cells = [replace(cell, saved=planner.saved_setting(cell.model)) for cell in cells]
    for first in subjects_of_requirements(cells):
        own = [cell for cell in cells if cell.subject == first.subject]
        required: dict[str, tuple[Mapping[str, Any], list[str]]] = {}
        for figure in figures:
            tried = [planner.change(first.work["target"]), *(cell.work for cell in own if _tries(cell, figure))]
            for work in tried:
                size = work.get("eps"), work.get("sticker"), float(work.get("norm", math.inf))
                change = planner.change(first.work["target"], *size)
                required.setdefault(str(base.stored_change(change)), (change, []))[1].append(figure)
        setting = DefendedTarget(first.model, first.defence, first.strength, first.work["target"])
        yield from ((setting, change, list(dict.fromkeys(names))) for change, names in required.values())


def subjects_of_requirements(cells: list[Cell[Any]]) -> list[Cell[Any]]:
    """The clean cells of the settings that must meet the study's requirements.

    Every defended setting must, and the model as it is where it has defences of its own or the study adds none. A
    model that is never attacked, and serves as another's member or an attacker's surrogate, need not.
    """
    clean = list({cell.subject: cell for cell in cells if cell.kind == CLEAN}.values())
    attacked = {cell.model for cell in cells if cell.kind != CLEAN}
    serving = {name for cell in cells for name in PROTOCOLS[cell.kind].model_names(cell.work) if name != cell.model}
    defended = {cell.model for cell in clean if cell.defence != NO_DEFENCE}
    return [
        cell
        for cell in clean
        if cell.model not in serving - attacked and (cell.shown_setting != NO_DEFENCE or cell.model not in defended)
    ]


def _tries(cell: Cell[Any], figure: str) -> bool:
    if not is_untargeted(cell) or cell.work.get("norm") == "1":
        return False
    if cell.kind != "attack":
        return figure in (cell.work["threat_models"] or [figure])
    return threat_of(cell, named_in(cell.work, plug_ins.load).declaration.needs) == figure


def _request(work: AuditWork, targets: Targets, batch_size: int, seed: int = 0, as_png: bool = False) -> Request:
    return Request(
        targets.estimator(work["target"]),
        base.built_change(work, targets),
        Effort(work["max_queries"], work["max_iter"], work["nb_gradients"], work["draws"], batch_size),
        seed,
        work["threat_models"],
        [Requirement(figure, 0) for figure in work.get("required", [])],
        [targets.plain(name) for name in work.get("surrogates", [])],
        targeted="target_class" in work,
        as_png=as_png,
    )


def _attackers(request: Request) -> list[Attacker]:
    """As far as they can be told without the images."""
    model = request.estimator
    traits = Traits(not Answers(model).is_deterministic, why_only_queries(model), "scores", (), 0.0)
    return Setup.planned(request, traits).everyone()


def _migrated(stored: Stored[AuditWork]) -> Columns:
    """From the earlier layout, whose columns are (image, attack), and whose worst case is chosen by `selection`."""
    facts = stored.facts[0]
    images = np.arange(stored.nb_images)
    wide = {name: values for name, values in stored.columns.items() if values.ndim > 1}
    columns = {"label": stored.columns["label"], "clean_correct": wide["clean_correct"][:, 0]}
    names = np.array([name for _, name in facts["attacks"]])
    for threat in dict.fromkeys(threat for threat, _ in facts["attacks"]):
        places = [place for place, (own, _) in enumerate(facts["attacks"]) if own == threat]
        for place in places:
            leaves_radius = np.full(len(images), names[place] in facts.get("leave_radius", {}).get(threat, []))
            own = {name: values[:, place] for name, values in wide.items()} | {"leaves_radius": leaves_radius}
            columns |= {f"{threat}/{names[place]}/{name}": values for name, values in own.items()}
        places.sort(key=lambda place: wide["selection"][:, place].sum())
        choice = np.array(places)[wide["selection"][:, places].argmin(1)]
        own = {name: values[images, choice] for name, values in wide.items()}
        own |= {"attack": names[choice], "spared": np.zeros(len(images), bool)}
        columns |= {f"{threat} {name}": values for name, values in own.items()}
    return columns
