"""A study's verdict: for each model, setting and radius, one figure for each kind of attacker."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from art_vit.assessment.lineups import INCLUDED
from art_vit.assessment.results import CONSTANT
from art_vit.evaluation import Evaluation
from art_vit.evaluation.faults import knows_one_class
from art_vit.evaluation.intervals import OUTDATED, verdict_share
from art_vit.evaluation.requirements import CLEAN, Check, Requirement, parse_requirements
from art_vit.reports.next_steps import Commands, next_steps
from art_vit.reports.ranking import is_useless
from art_vit.reports.study_tables import clean_results, grouped
from art_vit.reports.verdict import Bar, NextStep, Panel, Verdict
from art_vit.studies import Run
from art_vit.studies.deployed import is_onnx, is_url
from art_vit.studies.protocols.attack_work import is_unaware, needs_only_labels, query_budget
from art_vit.studies.records import NO_DEFENCE
from art_vit.studies.results import CellResult

_NO_ATTACK = "The study runs no attack of this kind on this model and setting."
_UNAWARE = (
    'The model is random, and none of these attacks allows for that, so the figure may be far too high. Add "audit" to '
    "the attacks of the study."
)
_OUTDATED = "The code that computed this figure has been corrected since. Run the study again."
_UNFINISHED = "Some of the attacks on this model are unfinished or have failed. Run the study again."
_USELESS = "The model is no better than chance, so its robustness means nothing."


class _Attempt(NamedTuple):
    threat: str
    name: str
    found: Evaluation
    void: list[str]


def study_verdict(run: Run, warnings: list[str], commands: Commands | None = None) -> Verdict:
    """The requirements hold for every defended setting of a model, or for the model itself if it has none."""
    requirements = parse_requirements(run.manifest["study"].get("require", []))
    cells = [r for r in run.results if r.cell.kind in ("attack", "audit") and not _is_targeted(r)]
    defended = {result.cell.model for result in cells if result.cell.defence != NO_DEFENCE}
    panels: list[tuple[Panel, CellResult]] = []
    for results in grouped(cells, lambda result: (result.cell.model, result.cell.setting)).values():
        radii = list(grouped(results, lambda result: result.cell.radius).values())
        own = [_panel(run, each) for each in radii]
        cell = results[0].cell
        if cell.shown_setting != NO_DEFENCE or cell.model not in defended:
            _add_checks(run, own, radii, requirements)
        panels += [(panel, results[0]) for panel in own]
    panels.sort(key=lambda pair: _order(pair[0], run.manifest["study"].get("eps")))
    steps = _next_steps(run, *panels[0], commands or Commands()) if panels else []
    if requirements and not panels:
        checks = [
            Check(
                each,
                None,
                "The study has no untargeted attack and no audit. Add one, so that the requirement can be checked.",
            )
            for each in requirements
        ]
        empty = Panel("The study", run.manifest["study"]["eps"], np.inf, [], {}, checks)
        return Verdict(run.manifest["study"]["title"], [empty], [], warnings)
    return Verdict(run.manifest["study"]["title"], [panel for panel, _ in panels], steps, warnings)


def _is_targeted(result: CellResult) -> bool:
    return "target_class" in result.cell.work or bool(result.cell.work.get("options", {}).get("targeted"))


def _attempts(result: CellResult) -> Iterator[_Attempt]:
    cell = result.cell
    if cell.kind == "audit":
        for threat, found in result.value.threat_models.items():
            worst = found.worst_case
            yield _Attempt(threat, "audit", worst, worst.void)
        return
    threat = "white_box" if cell.threat == "gradients" else "labels" if needs_only_labels(result) else cell.threat
    # GFCS reads scores, and has a surrogate too.
    threat = "surrogate" if "surrogates" in cell.work else threat
    yield _Attempt(threat, cell.attack, result.value, result.value.void or [_UNAWARE] * is_unaware(result))


def _panel(run: Run, results: list[CellResult]) -> Panel:
    cell = results[0].cell
    complete = [result for result in results if result.facts and result.is_complete]
    attempts = [attempt for result in complete for attempt in _attempts(result)]
    bars = []
    if attempts:
        first = attempts[0].found
        useless = [CONSTANT] if knows_one_class(first.records) else [_USELESS] * is_useless(run, cell.model)
        clean = verdict_share(first.records["clean_correct"] / first.draws, void=useless == [CONSTANT])
        bars = [Bar(CLEAN, clean, useless * clean.is_void)]
        bars += [_bar(threat, attempts, useless) for threat in INCLUDED if any(a.threat == threat for a in attempts)]
    if any(result.is_outdated for result in complete):
        bars[1:] = [
            replace(b, share=replace(b.share, mark=b.share.mark or OUTDATED), void=[_OUTDATED]) for b in bars[1:]
        ]
    reason = _NO_ATTACK if len(complete) == len(results) else _UNFINISHED
    untested = {threat: reason for threat in INCLUDED if all(bar.figure != threat for bar in bars)}
    subject = cell.model + (
        f" {cell.shown_setting}" if cell.saved else f" with {cell.setting}" * (cell.defence != NO_DEFENCE)
    )
    budgets = [r.cell.work["max_queries"] if r.cell.kind == "audit" else query_budget(r.cell) for r in results]
    only_correct = run.manifest["study"]["data"]["select"] == "correct"
    eps = cell.work["eps"]
    norm = float(cell.work.get("norm", "inf"))
    return Panel(subject, eps, norm, bars, untested, [], only_correct, max(filter(None, budgets), default=None))


def _bar(threat: str, attempts: list[_Attempt], useless: list[str]) -> Bar:
    own = [attempt for attempt in attempts if attempt.threat == threat]
    allowed = [attempt for attempt in attempts if attempt.threat in INCLUDED[threat]]
    held = np.stack([attempt.found.held for attempt in allowed])
    # Choosing an attack for each image on the draws that are scored would count luck as strength.
    worst = held.min(0) if np.isin(held, (0, 1)).all() else held[held.mean(1).argmin()]
    # Where nothing is left, no fault of an attack can have made the figure too high.
    void = useless or (own[0].void if all(attempt.void for attempt in own) and worst.any() else [])
    return Bar(threat, verdict_share(worst, void=bool(void)), void, list(dict.fromkeys(a.name for a in allowed)))


def _add_checks(run: Run, panels: list[Panel], radii: list[list[CellResult]], requirements: list[Requirement]) -> None:
    """A requirement is checked at every radius that has its figure, and the clean one once, on the clean images."""
    cell = radii[0][0].cell
    is_complete = all(result.is_complete for results in radii for result in results)
    for requirement in requirements:
        found = [(panel, bar) for panel in panels for bar in panel.bars if bar.figure == requirement.figure]
        clean = clean_results(run).get((cell.model, cell.setting))
        if requirement.figure == CLEAN and clean is not None and clean.is_complete:
            void = [CONSTANT] * knows_one_class(clean.columns) or (found[0][1].void if found else [])
            values = clean.columns["clean_correct"] / clean.cell.work["draws"]
            found = [(panels[0], Bar(CLEAN, verdict_share(values, void=bool(void)), void))]
        if not found or not is_complete:
            reason = _NO_ATTACK if is_complete else _UNFINISHED
            panels[0].checks.append(Check(requirement, None, reason, panels[0].subject))
            continue
        for panel, bar in found:
            subject = panel.subject + f" at {panel.radius}" * (requirement.figure != CLEAN)
            panel.checks.append(Check(requirement, bar.share, " ".join(bar.void), subject))


def _order(panel: Panel, eps: float | None) -> tuple[object, ...]:
    """What misses a requirement comes first, and then the most robust at the study's own radius."""
    weakest = panel.weakest
    statuses = {check.status for check in panel.checks}
    return (
        "failed" not in statuses,
        statuses <= {"met"},
        not panel.checks,
        weakest is None,
        panel.eps != eps,
        panel.radius,
        -(weakest.share.value if weakest else 0),
    )


def _next_steps(run: Run, panel: Panel, result: CellResult, commands: Commands) -> list[NextStep]:
    model = run.manifest["study"]["models"].get(result.cell.model, {})
    source = model.get("source") or ""
    is_plain = source and not (model.get("weights") or model.get("args") or is_url(source) or is_onnx(source))
    # The folders of this machine mean nothing to the page's readers.
    trainable = (Path(source).name if Path(source).is_absolute() else source) if is_plain else None
    return next_steps(
        panel, replace(commands, trainable=trainable, clean_images="clean-images"), was_cut_short=not run.is_complete
    )
