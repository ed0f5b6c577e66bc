"""Matplotlib figures. None touches pyplot, so none needs a display; save one with `figure.savefig`."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from art_vit.errors import UserError
from art_vit.evaluation import Share, Transfer
from art_vit.evaluation.strength import Setting

UNDEFENDED = "no defence"
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#7A5195")
_MARKERS = "osD^vPX*"
_STYLE: Any = {
    "text.parse_math": False,
    "font.size": 9.5,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
}


@dataclass
class Curve:
    """`style` numbers the colour and marker, so that a defence looks the same in every figure. None is black."""

    label: str
    style: int | None
    x: Sequence[float]
    y: Sequence[float]
    intervals: Sequence[Share] = ()


@contextmanager
def _canvas(width: float, height: float, title: str | None) -> Iterator[tuple[Figure, Any]]:
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(width, height), layout="constrained")
        axes = figure.subplots()
        if title:
            axes.set_title(title, wrap=True)
        yield figure, axes


def plot_curves(
    curves: Sequence[Curve], x_label: str, y_label: str, *, x_kind: str = "linear", title: str | None = None
) -> Figure:
    """Shares against an axis that is `linear`, `log` or `percent`. Curves with intervals are points, others steps."""
    columns = 3 if max((len(curve.label) for curve in curves), default=0) <= 15 else 2
    with _canvas(4.8, 3.2 + 0.2 * np.ceil(len(curves) / columns), title) as (figure, axes):
        handles = []
        for curve in curves:
            colour = "black" if curve.style is None else _COLOURS[curve.style % len(_COLOURS)]
            if curve.intervals:
                marker = "*" if curve.style is None else _MARKERS[curve.style % len(_MARKERS)]
                low, high = zip(*((s.low, s.high) for s in curve.intervals), strict=True)
                axes.vlines(curve.x, low, high, color=colour, alpha=0.3, linewidth=1)
                for x, share in zip(curve.x, curve.intervals, strict=True):
                    if share.mark:
                        axes.annotate(share.mark, (x, share.value), (5, 5), textcoords="offset points", color="#b3261e")
                look = {"marker": marker, "markersize": 9 if marker == "*" else 5, "linewidth": 1.2}
            else:
                dashes = "--" if curve.style is None or curve.style >= len(_COLOURS) else "-"
                look = {"drawstyle": "steps-post", "linewidth": 1.5, "linestyle": dashes}
            handles += axes.plot(curve.x, curve.y, color=colour, **look)
        axes.set(xlabel=x_label, ylabel=y_label, ylim=(-0.03, 1.03))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        if x_kind == "log":
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:,g}")
            axes.xaxis.set_minor_formatter("")
        elif x_kind == "percent":
            axes.xaxis.set_major_formatter(lambda value, _: f"{value * 100:.4g}%")
            axes.locator_params(axis="x", nbins=6)
        axes.grid(alpha=0.25)
        legend = figure.legend(handles, ["-"] * len(handles), loc="outside lower center", ncols=columns)
        # Set afterwards, because Matplotlib may drop a label that starts with an underscore.
        for text, curve in zip(legend.get_texts(), curves, strict=True):
            text.set_text(curve.label)
    return figure


def trade_off_curve(label: str, style: int | None, points: Sequence[tuple[Share, Share]]) -> Curve:
    """From pairs of clean and robust accuracy."""
    clean, robust = zip(*points, strict=True)
    return Curve(label, style, [s.value for s in clean], [s.value for s in robust], robust)


def plot_trade_off(
    curves: Mapping[str, Sequence[Setting]] | Sequence[Setting],
    *,
    measure: str = "robust_accuracy",
    title: str | None = None,
) -> Figure:
    """Robust against clean accuracy, for a result of `trade_off` or `compare_defences`, or several by name.

    :param measure: A key of `Evaluation.shares`. The papers plot `"robust_accuracy_if_correct"`.
    """
    series: dict[str, list[tuple[Share, Share]]] = {}
    for name, settings in curves.items() if isinstance(curves, Mapping) else [(None, curves)]:
        for setting in settings:
            if setting.result is None or measure not in setting.result.shares:
                raise UserError(
                    f"A setting has no result for {measure!r}. Pass the settings that `trade_off` returns, and a key "
                    "of `Evaluation.shares` as `measure`."
                )
            label = UNDEFENDED if setting.strength is None else name or getattr(setting.kind, "__name__", "defence")
            series.setdefault(label, []).append((setting.clean_accuracy, setting.result.shares[measure]))
    if not series:
        raise UserError("There are no settings to plot.")
    drawn = [trade_off_curve(UNDEFENDED, None, [p]) for p in series.pop(UNDEFENDED, [])[:1]]
    drawn += [trade_off_curve(label, style, points) for style, (label, points) in enumerate(series.items())]
    return plot_curves(drawn, "Clean accuracy", measure.replace("_", " ").capitalize(), x_kind="percent", title=title)


def plot_transfer(transfer: Transfer, *, title: str | None = None) -> Figure:
    """A heat map of attack success, with lines between the families. White-box cells are in brackets."""
    order = sorted(range(len(transfer.names)), key=lambda i: transfer.families.index(transfer.families[i]))
    names = [transfer.names[i] for i in order]
    matrix = transfer.matrix[np.ix_(order, order)]
    n = len(order)
    side = 2.2 + 0.5 * n + 0.06 * max(map(len, names))
    with _canvas(side + 0.9, side, title) as (figure, axes):
        image = axes.imshow(matrix, cmap="Blues", vmin=0, vmax=1)
        for (i, j), value in np.ndenumerate(matrix):
            text = "void" if names[i] in transfer.void else "–" if np.isnan(value) else f"{value:.0%}"
            white_box = i == j and names[i] not in transfer.copied
            colour = "white" if value > 0.55 else "black"
            axes.text(j, i, f"({text})" if white_box else text, ha="center", va="center", color=colour, size=8.5)
        axes.set_xticks(range(n), names, rotation=40, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(n), names)
        axes.set(xlabel="Tried on", ylabel="Crafted on")
        start = 0
        centres = []
        families = []
        for family, members in itertools.groupby(transfer.families[i] for i in order):
            size = len(list(members))
            if start:
                axes.axhline(start - 0.5, color="white", linewidth=4)
                axes.axvline(start - 0.5, color="white", linewidth=4)
            centres.append(start + (size - 1) / 2)
            families.append(family)
            start += size
        top = axes.secondary_xaxis("top")
        top.set_xticks(centres, families, weight="bold")
        for each in (axes, top):
            each.tick_params(length=0)
            each.spines[:].set_visible(False)
        figure.colorbar(image, ax=axes, format=PercentFormatter(1), label="Attack success", shrink=0.7)
    return figure
