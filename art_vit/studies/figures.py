"""The figures of a run's verdict: for each model, setting and change, the worst case under each threat model."""

from dataclasses import replace
from typing import Any

from art_vit.evaluation import Audit
from art_vit.evaluation.faults import UNAWARE, knows_one_class
from art_vit.evaluation.figures import Figure
from art_vit.evaluation.intervals import is_near_chance
from art_vit.evaluation.joining import Judged, beaten_gradients, worst_of
from art_vit.evaluation.worst_case import ThreatFigure, clean_figure
from art_vit.studies.protocols.attack_work import is_unaware, is_untargeted, threat_of
from art_vit.studies.records import NO_DEFENCE, Cell
from art_vit.studies.results import CellResult, Run
from art_vit.threats import THREAT_MODELS

_USELESS = "The model is no better than chance, so its robustness means nothing."
_OUTDATED = "The code that computed this figure has been corrected since. Run the study again."


def clean_results(run: Run) -> dict[tuple[str, str], CellResult]:
    """By model and setting."""
    return {result.cell.subject: result for result in run.select("clean")}


def is_useless(run: Run, model: str) -> bool:
    """Whether the model is constant, or no better than chance. Such a one cannot be fooled, having nothing to lose."""
    clean = clean_results(run).get((model, NO_DEFENCE))
    if clean is None or "label" not in clean.columns:
        return False
    return knows_one_class(clean.columns) or is_near_chance(clean.value.value, clean.nb_images, clean.nb_classes)


def figure_of_clean_images(run: Run, result: CellResult) -> Figure:
    return clean_figure(result.columns, result.cell.work["draws"], **_facts(run, [result]))


def figures_of(run: Run, results: list[CellResult]) -> list[Figure]:
    """The clean figure, the threat models' and a proof's, from finished cells of one model, setting and change."""
    found = [each for result in results for each in judged(result)]
    proofs = [result.value.proved for result in results if has_proof(result)]
    if not found and not proofs:
        return []
    facts = _facts(run, results)
    first = min([*(each.value for each in found), *proofs], key=lambda each: not isinstance(each, ThreatFigure))
    clean = clean_figure(first.records, first.draws, **facts)
    useless = clean.void or ([_USELESS] if is_useless(run, results[0].cell.model) else [])
    is_outdated = any(result.is_outdated for result in results)
    attacked = [worst_of(threat, found) for threat in THREAT_MODELS if threat in {each.threat for each in found}]
    figures = [clean]
    for each in attacked + proofs[:1]:
        void = [_OUTDATED] if is_outdated else useless or each.void
        figures.append(replace(each.figure(**facts), void=void, is_outdated=is_outdated))
    return figures


def has_proof(result: CellResult) -> bool:
    return isinstance(result.value, Audit) and result.value.proved is not None


def masking_reasons_of(run: Run, cell: Cell[Any]) -> list[str]:
    """For a gradient attack's cell: whether the query attacks beside it show that the sound ones were misled."""
    if cell.threat != "gradients" or not is_untargeted(cell):
        return []
    results = run.comparable.get((cell.subject, cell.radius, cell.seed), [])
    return beaten_gradients([each for result in results for each in judged(result) if not each.value.void])


def _facts(run: Run, results: list[CellResult]) -> dict[str, Any]:
    return {
        "is_random": any(facts.get("is_random", False) for result in results for facts in result.facts),
        "class_names": run.manifest.get("class_names"),
        "data_classes": run.manifest["image_sets"].get("assessed", {}).get("classes", ()),
    }


def judged(result: CellResult) -> list[Judged]:
    """An attack's result, or each worst case of an audit. One that ignores a model's noise is void in a verdict."""
    cell = result.cell
    if cell.kind == "attack":
        void = result.value.void or ([UNAWARE] if is_unaware(result) else [])
        return [Judged(threat_of(cell, result.facts[0].get("needs", ())), cell.attack, result.value, void)]
    required = cell.work.get("required", [])
    worst = {threat: each.worst_case for threat, each in result.value.threat_models.items()}
    return [Judged(threat, cell.attack, each, each.void, threat in required) for threat, each in worst.items()]
