"""An assessment's page, and beside it the verdict as files."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from art_vit.assessment import Assessment
from art_vit.assessment.results import STOPS
from art_vit.evaluation.requirements import CLEAN
from art_vit.plurals import counted
from art_vit.reports.html import image_uri, perturbation_uri, write_page
from art_vit.reports.next_steps import Commands, next_steps
from art_vit.reports.verdict import ATTACKERS, Bar, Panel, Verdict
from art_vit.reports.verdict_files import write_verdict_files
from art_vit.runs.environment import versions

_MOST_CLASSES = 8
_MOST_EXAMPLES = 4


class _Class(NamedTuple):
    name: str
    nb_images: int
    shares: list[float]


def write_assessment(
    result: Assessment,
    out: str | Path,
    name: str = "the model",
    *,
    commands: Commands | None = None,
    method: Mapping[str, str] | None = None,
) -> Path:
    """Write `index.html`, `verdict.json`, `junit.xml` and `summary.md` to `out`, and return the page.

    :param method: Further lines for the page's section on the method.
    """
    folder = Path(out).expanduser()
    verdict = verdict_of(result, name, commands or Commands())
    facts = {key: getattr(result, key) for key in ("stopped", "passes", "calls")}
    observed = {key: getattr(result.traits, key) for key in ("is_random", "has_gradients", "answers")}
    write_verdict_files(
        verdict, folder, **facts, images_planned=result.nb_planned, observed=observed, seed=result.plan.seed
    )
    write_page(
        folder / "index.html",
        "assessment.html",
        verdict=verdict,
        attackers=ATTACKERS,
        result=result,
        classes=_weakest_classes(result),
        examples=_examples(result),
        method={**(method or {}), **_method(result)},
    )
    return folder / "index.html"


def verdict_of(result: Assessment, name: str, commands: Commands) -> Verdict:
    plan = result.plan
    bars = [
        Bar(threat, each.share, each.void, list(_winners(result, threat)))
        for threat, each in result.threat_models.items()
    ]
    clean = Bar(CLEAN, result.clean, bars[0].void[:1] if result.clean.is_void else [])
    panel = Panel(name, plan.eps, plan.norm, [clean, *bars], result.untested, result.checks, False, plan.max_queries)
    steps = next_steps(panel, commands, was_cut_short=result.stopped in ("calls", "minutes"))
    return Verdict(f"How robust is {name}?", [panel], steps, result.warnings)


def _winners(result: Assessment, threat: str) -> dict[str, int]:
    """For each attack, the images that it was the one to break."""
    figure = result[threat]
    fallen = (figure.held < 0.5) & (result.clean_correct >= 0.5)
    return dict(Counter(str(attack) for attack in figure.attack[fallen] if attack).most_common())


def _called(result: Assessment, index: int) -> str:
    names = result.class_names
    if not names:
        return f"class {index}"
    return names[index].split(",")[0] if index < len(names) else "another label"


def _weakest_classes(result: Assessment) -> list[_Class]:
    columns = [result.clean_correct, *(figure.held for figure in result.threat_models.values())]
    found = []
    for label in np.unique(result.labels):
        rows = result.labels == label
        found.append(_Class(_called(result, label), int(rows.sum()), [float(each[rows].mean()) for each in columns]))
    # A class with one image would otherwise top the list by chance.
    return sorted(found, key=lambda each: (np.mean(each.shares[1:]) * each.nb_images + 0.5) / (each.nb_images + 1))[
        :_MOST_CLASSES
    ]


def _examples(result: Assessment) -> list[dict[str, Any]]:
    """Of different classes, as far as there are any."""
    labels = [result.labels[example.row] for example in result.examples]
    turns = [labels[:place].count(label) for place, label in enumerate(labels)]
    rows = []
    for place in np.argsort(turns, kind="stable")[:_MOST_EXAMPLES]:
        example = result.examples[place]
        clean, attacked = (each if len(each) in (1, 3) else each[:1] for each in (example.clean, example.attacked))
        rows.append(
            {
                "uris": [image_uri(clean), perturbation_uri(clean, attacked), image_uri(attacked)],
                "label": _called(result, labels[place]),
                "answer": _called(result, example.answer),
            }
        )
    return rows


def _method(result: Assessment) -> dict[str, str]:
    plan = result.plan
    spent = f"{counted(result.passes, 'pass')} through a model"
    if result.calls is not None:
        spent = counted(result.calls, "call")
    takes_gradients = result.threat_models.keys() - {"labels", "queries"} or result.traits.has_gradients
    steps = f", or {counted(plan.max_iter, 'gradient step')}" if takes_gradients else ""
    method = {
        "The model": str(result.traits),
        "Images": f"{len(result.images):,} of the {result.nb_planned:,} planned. {STOPS.get(result.stopped or '', '')}",
        "Budget": f"On each image, an attack may spend {counted(plan.max_queries, 'query')}{steps}.",
    }
    for threat, figure in result.threat_models.items() if len(result.images) else ():
        fooled = [f"{attack} on {counted(count, 'image')}" for attack, count in _winners(result, threat).items()]
        text = f"These attacks fooled the model: {'; '.join(fooled)}." if fooled else "No attack fooled the model."
        if spared := int(figure.spared.sum()):
            text += (
                f" To save time, the long query attacks skipped {counted(spared, 'image')} on which the gradient "
                "attacks had failed."
            )
        method[ATTACKERS[threat].called] = text
    return {
        **method,
        "Cost since it was last started": f"{spent}, {result.seconds / 60:.1f} minutes",
        "Seed": str(plan.seed),
        "Versions": ", ".join(f"{name} {version}" for name, version in versions().items()),
    }
