"""The figures of a run. Each function yields a title and a figure, and draws only when asked for the next."""

import re
from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

from art_vit.evaluation.intervals import share
from art_vit.reports.plots import UNDEFENDED, Curve, plot_curves, plot_transfer, trade_off_curve
from art_vit.reports.study_tables import measure
from art_vit.studies import Run
from art_vit.studies.figures import clean_results
from art_vit.studies.ranking import attack_title, best_of_each_defence, is_void, ranked
from art_vit.studies.records import NO_DEFENCE
from art_vit.studies.results import CellResult, grouped
from art_vit.threats.geometry import within_radius

Figures = Iterator[tuple[str, Figure]]


def trade_offs(run: Run) -> Figures:
    clean = clean_results(run)
    styles = _styles(run)
    measured = [r for r in _sound(run) if r.cell.subject in clean]
    for title, results in grouped(measured, _title).items():
        curves = []
        for defence, points in grouped(results, lambda r: r.cell.defence).items():
            points.sort(key=_total_strength)
            pairs = [(clean[r.cell.subject].value, r.value.shares["robust_accuracy"]) for r in points]
            curves.append(
                trade_off_curve(_label(points[0]) if defence == NO_DEFENCE else defence, styles[defence], pairs)
            )
        if len(curves) > 1:
            yield title, plot_curves(curves, "Clean accuracy", measure(run).capitalize(), x_kind="percent")


def success_by_queries(run: Run) -> Figures:
    styles = _styles(run)
    for title, results in grouped(_with_distances(run), _title).items():
        curves = []
        for result in _best_settings(run, results):
            distances = _distances(result)
            inside = within_radius(distances, result.value.eps) if "eps" in result.cell.work else np.isfinite(distances)
            queries = result.facts[0]["checkpoints"]
            curves.append(Curve(_label(result), styles[result.cell.defence], queries, inside.mean(0)))
        if curves:
            yield (
                title,
                plot_curves(curves, "Queries for each image", "Attack success, as the attacker saw it", x_kind="log"),
            )


def success_by_radius(run: Run) -> Figures:
    """From attacks that were run at several radii, or else from those that look for the least distance."""
    styles = _styles(run)
    with_radius = [result for result in _sound(run) if "eps" in result.cell.work]
    for title, results in grouped(with_radius, lambda r: f"{r.cell.model}: {r.cell.attack}").items():
        axis = f"{results[0].cell.radius.split()[0]} radius"
        settings = grouped(results, lambda r: r.cell.setting)
        curves = []
        best = _best_settings(run, results)
        if len({result.cell.radius for result in results}) > 1:
            for result in best:
                points = sorted(settings[result.cell.setting], key=lambda r: r.value.eps)
                success = [share(1 - r.value.held) for r in points]
                radii = [r.value.eps for r in points]
                style = styles[result.cell.defence]
                curves.append(Curve(_label(result), style, radii, [s.value for s in success], success))
            yield title, plot_curves(curves, axis, "Attack success on fresh draws")
        elif best and "distances" in best[0].columns and not best[0].facts[0]["has_radius"]:
            radii = list(np.linspace(0, 4 * best[0].value.eps, 200))
            for result in best:
                inside = _distances(result)[:, -1:] <= np.array(radii)
                curves.append(Curve(_label(result), styles[result.cell.defence], radii, inside.mean(0)))
            yield title, plot_curves(curves, axis, "Attack success, as the attacker saw it")


def transfer_maps(run: Run) -> Figures:
    for result in run.select("transfer"):
        yield (
            (f"Transfer at {result.cell.radius}. Brackets mark examples tried on the model they were made on."),
            plot_transfer(result.value),
        )


def _sound(run: Run) -> list[CellResult]:
    """A void figure is not drawn."""
    return [result for result in run.select("attack") if not is_void(result)]


def _with_distances(run: Run) -> list[CellResult]:
    return [result for result in _sound(run) if "distances" in result.columns and "change" not in result.cell.work]


def _distances(result: CellResult) -> np.ndarray:
    """A row for each image under each seed."""
    return np.concatenate([each.columns["distances"] for each in result.by_seed.values()])


def _best_settings(run: Run, results: list[CellResult]) -> list[CellResult]:
    styles = _styles(run)
    best = [contender.result for contender in best_of_each_defence(ranked(run, results))]
    return sorted(best, key=lambda result: list(styles).index(result.cell.defence))


def _styles(run: Run) -> dict[str, int | None]:
    defences = dict.fromkeys(result.cell.defence for result in run.results if result.cell.defence != NO_DEFENCE)
    return {NO_DEFENCE: None, **{defence: number for number, defence in enumerate(defences)}}


def _total_strength(result: CellResult) -> float:
    return sum(map(float, re.findall(r"[\d.]+(?:e[-+]\d+)?", result.cell.strength)))


def _title(result: CellResult) -> str:
    return f"{result.cell.model}: {attack_title(result.cell)}"


def _label(result: CellResult) -> str:
    return UNDEFENDED if result.cell.shown_setting == NO_DEFENCE else result.cell.shown_setting
