"""Plots of robust accuracy against the radius and against the queries, for several attacks or defences."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from art_vit.checks import check_choice
from art_vit.errors import UserError
from art_vit.evaluation import Evaluation, QueryCurve
from art_vit.reports.plots import Curve, plot_curves
from art_vit.threats.changes import norm_text


def plot_accuracy_by_radius(
    results: Mapping[str, Sequence[Evaluation]], *, measure: str = "robust_accuracy", title: str | None = None
) -> Figure:
    """One line for each name, from `accuracy_by_radius` or from calls of `evaluate`. Void points are left out.

    :param measure: A key of `Evaluation.shares`, such as `"target_hit_rate"`.
    """
    if not isinstance(results, Mapping) or not results or not all(results.values()):
        raise UserError('Give each line a name and at least one evaluation, as in `{"no defence": results}`.')
    norms = {result.norm for line in results.values() for result in line}
    if len(norms) > 1:
        raise UserError("Radii in different norms cannot share an axis. Make a plot for each norm.")
    curves = []
    for style, (name, line) in enumerate(results.items()):
        for result in line:
            check_choice("measure", measure, result.shares)
        sound = sorted((result for result in line if not result.failed_a_check), key=lambda result: result.eps)
        label = name if len(sound) == len(line) else f"{name} ({len(line) - len(sound)} void)"
        shares = [result.shares[measure] for result in sound]
        curves.append(Curve(label, style, [result.eps for result in sound], [s.value for s in shares], shares))
    return plot_curves(curves, f"{norm_text(norms.pop())} radius", measure.replace("_", " ").capitalize(), title=title)


def plot_accuracy_by_queries(results: Mapping[str, QueryCurve], *, title: str | None = None) -> Figure:
    """One line for each name, from `accuracy_by_queries`. Where fresh draws give another figure, a point shows it."""
    if not isinstance(results, Mapping) or not results:
        raise UserError('Give each line a name, as in `{"Square": curve}`.')
    curves = []
    for style, (name, result) in enumerate(results.items()):
        seen = [s.value for s in result.attacker_view]
        fresh = result.fresh_draws
        if fresh.is_void:
            curves.append(Curve(f"{name} (void)", style, [], []))
            continue
        curves.append(Curve(name, style, result.queries.tolist(), seen))
        if fresh.value != seen[-1]:
            curves.append(Curve(f"{name}, fresh draws", style, [result.queries[-1]], [fresh.value], [fresh]))
    y_label = "Robust accuracy, as the attacker saw it"
    return plot_curves(curves, "Queries for each image", y_label, x_kind="log", title=title)
