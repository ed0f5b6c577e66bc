"""A study's verdict: a panel for each model, setting and radius."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from art_vit.evaluation.requirements import Check, Requirement, parse_requirements
from art_vit.opening.description import is_onnx, is_url
from art_vit.reports.next_steps import Commands, next_steps
from art_vit.reports.study_tables import with_setting
from art_vit.reports.verdict import NextStep, Panel, Verdict
from art_vit.studies import Run
from art_vit.studies.figures import clean_results, figure_of_clean_images, figures_of
from art_vit.studies.protocols.attack_work import is_untargeted, query_budget
from art_vit.studies.protocols.audit import subjects_of_requirements
from art_vit.studies.protocols.base import stored_change
from art_vit.studies.records import NO_DEFENCE
from art_vit.studies.results import CellResult, grouped
from art_vit.threats import THREAT_MODELS
from art_vit.threats.access import CLEAN

_NO_ATTACK = "The study runs no attack of this kind on this model and setting."
_NOT_REQUIRED = "The run lacks the full attacks that a requirement needs. Run the study again."
_UNFINISHED = "Some of the attacks on this model are unfinished or have failed. Run the study again."


def study_verdict(run: Run, warnings: list[str], commands: Commands | None = None) -> Verdict:
    """The requirements hold for every defended setting of a model, or for the model itself if it has none.

    They hold under every seed too, so each panel is that of the seed under which it does worst.
    """
    study = run.manifest["study"]
    every = [pair for seed in run.seeds for pair in _panels(run.at_seed(seed))]
    repeated = grouped(every, lambda pair: (pair[1].cell.subject, pair[1].cell.radius))
    panels = [_worst_seed(pairs) for pairs in repeated.values()]
    panels.sort(key=lambda pair: _order(pair[0], study.get("eps")))
    steps = _next_steps(run, *panels[0], commands or Commands()) if panels else []
    return Verdict(study["title"], [panel for panel, _ in panels], steps, warnings)


def _worst_seed(pairs: list[tuple[Panel, CellResult]]) -> tuple[Panel, CellResult]:
    """With each requirement's worst check under any seed."""

    def rank(panel: Panel) -> tuple[Any, ...]:
        values = [figure.share.value for figure in panel.figures]
        is_sound = not any(figure.void for figure in panel.figures)
        return min(map(Check.rank, panel.checks), default=()), not values, is_sound, sum(values[1:]), values[:1]

    panel, result = min(pairs, key=lambda pair: rank(pair[0]))
    if len(pairs) > 1:
        checks = grouped([check for each, _ in pairs for check in each.checks], lambda check: str(check.requirement))
        panel.checks = [min(own, key=Check.rank) for own in checks.values()]
        panel.subject += f" (seed {result.cell.seed}, the worst of {len(pairs)})"
    return panel, result


def _panels(run: Run) -> list[tuple[Panel, CellResult]]:
    """Those of one seed, each with one of its results."""
    requirements = parse_requirements(run.manifest["study"].get("require", []))
    attacked = [result for result in run.results if is_untargeted(result.cell)]
    clean = [result for result in run.results if result.cell.kind == CLEAN and requirements]
    subjects = {cell.subject for cell in subjects_of_requirements([result.cell for result in attacked + clean])}
    # A requirement on `clean` alone needs no attack.
    unattacked = subjects - {result.cell.subject for result in attacked}
    attacked += [result for result in clean if result.cell.subject in unattacked]
    panels: list[tuple[Panel, CellResult]] = []
    for setting, results in grouped(attacked, lambda result: result.cell.subject).items():
        radii = list(grouped(results, lambda result: result.cell.radius).values())
        own = [_panel(run, each) for each in radii]
        if setting in subjects:
            for requirement in requirements:
                _add_checks(run, own, radii, requirement)
        panels += [(panel, each[0]) for panel, each in zip(own, radii, strict=True)]
    return panels


def _panel(run: Run, results: list[CellResult]) -> Panel:
    cell = results[0].cell
    complete = [result for result in results if result.facts and result.is_complete]
    is_clean = cell.kind == CLEAN
    figures = [figure_of_clean_images(run, each) for each in complete] if is_clean else figures_of(run, complete)
    reason = _NO_ATTACK if len(complete) == len(results) else _UNFINISHED
    reasons = {name: why for result in complete for name, why in result.facts[0].get("untested", {}).items()}
    measured = {figure.name for figure in figures}
    untested = {
        name: why for name, why in (dict.fromkeys(THREAT_MODELS, reason) | reasons).items() if name not in measured
    }
    subject = cell.model if cell.shown_setting == NO_DEFENCE else with_setting(cell.model, cell.shown_setting)
    budget = max(filter(None, (query_budget(result.cell) for result in results)), default=None)
    study = run.manifest["study"]
    only_correct = study["data"]["select"] == "correct"
    change = stored_change({key: study[key] for key in ("eps", "sticker") if study.get(key)} if is_clean else cell.work)
    return Panel(subject, change, figures, untested, [], only_correct, budget)


def _add_checks(run: Run, panels: list[Panel], radii: list[list[CellResult]], requirement: Requirement) -> None:
    """A requirement is checked wherever its own attacks were run, and the clean one once, on the clean images."""
    first = panels[0]
    cell = radii[0][0].cell
    clean = clean_results(run).get(cell.subject)
    gated = [
        (panel, result)
        for panel, results in zip(panels, radii, strict=True)
        for result in results
        if requirement.figure in result.cell.work.get("required", [])
    ]
    if clean is None or not all(result.is_complete for results in [[clean], *radii] for result in results):
        first.checks.append(Check(requirement, None, _UNFINISHED, first.subject))
    elif requirement.figure == CLEAN:
        figure = figure_of_clean_images(run, clean)
        first.checks.append(
            Check.of(requirement, replace(figure, void=first.figures[0].void or figure.void), first.subject)
        )
    elif not gated:
        first.checks.append(Check(requirement, None, _NOT_REQUIRED, first.subject))
    else:
        for panel, gate in gated:
            # A listed attack with a lower mean may leave more of one class, or over repeated submissions.
            figures = [each for each in panel.figures + figures_of(run, [gate]) if each.name == requirement.figure]
            checks = (Check.of(requirement, each, f"{panel.subject} at {panel.change}") for each in figures)
            panel.checks.append(min(checks, key=Check.rank))


def _order(panel: Panel, eps: float | None) -> tuple[object, ...]:
    """What misses a requirement comes first, and then the most robust at the study's own radius."""
    weakest = panel.weakest
    statuses = {check.status for check in panel.checks}
    return (
        "failed" not in statuses,
        statuses <= {"met"},
        not panel.checks,
        weakest is None,
        getattr(panel.change, "eps", eps) != eps,
        str(panel.change),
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
