"""The tables of a run, other than those that compare its defences. Each takes the run's mean over its seeds."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from art_vit.evaluation import Evaluation, Share
from art_vit.evaluation.intervals import OUTDATED, PValue, against_leader, margin_of_error
from art_vit.evaluation.results import MEANINGS
from art_vit.plurals import counted
from art_vit.reports.tables import Entry, Table, Value, with_best_marked
from art_vit.studies import Run
from art_vit.studies.protocols import PROTOCOLS
from art_vit.studies.protocols.ensemble_attacks import NO_ATTACK, member_names, named_members
from art_vit.studies.ranking import clean_losses
from art_vit.studies.records import NO_DEFENCE
from art_vit.studies.results import CellResult
from art_vit.threats import THREAT_MODELS

LEADER = "leader"
P_COLUMN = "p"
PAIRED_TESTS = "Each p is of a paired test against it over the images, with Holm's correction for their number."
THREATS = {
    "queries": "query attacks",
    "gradients": "gradient attacks",
    "surrogate": "attacks from another model",
    "weights": "attacks with the undefended weights",
}
_FIGURES = {
    "clean_accuracy": "Clean accuracy",
    "robust_accuracy": "Robust accuracy",
    "robust_accuracy_if_correct": "If right at first",
    "robust_accuracy_all_draws": "On all draws",
    "robust_accuracy_attacker_view": "Attacker's view",
    "target_hit_rate": "Target hit",
}


def measure(run: Run) -> str:
    """What the run's figures are called. Plain robust accuracy is a share of all images."""
    only_correct = run.manifest["study"].get("data", {}).get("select") == "correct"
    return "robust accuracy if correct" if only_correct else "robust accuracy"


def with_setting(model: str, setting: str) -> str:
    if setting == NO_DEFENCE:
        return f"{model} with no defence"
    return f"{model} {setting}" if setting.startswith("as saved") else f"{model} with {setting}"


def figure(result: CellResult, pick: Callable[[Any], Share | None]) -> Entry | None:
    """The share that `pick` takes from the result's value under each seed. None where no seed has it."""
    shares = {seed: share for seed, each in result.by_seed.items() if (share := pick(each.value)) is not None}
    entry = Entry.over_seeds(shares)
    return replace(entry, mark=entry.mark or (OUTDATED if result.is_outdated else "")) if shares else None


def robust(result: CellResult, pick: Callable[[Any], Evaluation | None] = lambda value: value) -> Entry | None:
    """The robust accuracy of an evaluation in the result, beside the clean accuracy of the same images."""
    entry = figure(result, lambda value: each.shares["robust_accuracy"] if (each := pick(value)) else None)
    evaluation = pick(result.value)
    return replace(entry, clean=evaluation.clean_accuracy) if entry and evaluation else entry


def strengths_table(run: Run) -> Table:
    rows: list[list[Value]] = []
    for found in run.manifest.get("strengths", []):
        losses = clean_losses(run, found["model"], found["setting"])
        if len(losses) > 1:
            points = [
                round(100 * float(each), 1) for each in (found["max_drop"], losses.mean(), margin_of_error(losses))
            ]
            rows.append([found["model"], found["setting"], *points])
    sets = {name: set(images["indices"]) for name, images in run.manifest["image_sets"].items()}
    tuning = sets.get("tuning", set())
    note = (
        f"Each strength is the greatest that kept to its limit on {counted(len(tuning), 'image')}. Its cost was then "
        f"measured on {'the same' if tuning & sets['clean'] else counted(len(sets['clean']), 'other image')}. The true "
        "cost lies within the margin of error with 95% confidence."
    )
    title = "The chosen strengths, and their cost in points of clean accuracy"
    return Table("strengths", title, note, ["Model", "Defence", "Limit", "Cost", "Margin of error"], rows)


def _counted_as(key: str, result: CellResult) -> Entry | None:
    return figure(result, lambda evaluation: evaluation.shares.get(key))


def detail_table(run: Run) -> Table:
    rows: list[list[Value]] = []
    for result in run.select("attack"):
        cell = result.cell
        seeds = result.by_seed.values()
        spent = [each.columns["queries"] for each in seeds if "queries" in each.columns]
        defence = cell.shown_setting if cell.saved else cell.defence
        names: list[Value] = [cell.model, defence, cell.strength, cell.attack, cell.radius, result.nb_images]
        figures = [_counted_as(key, result) for key in _FIGURES]
        mean_queries = round(float(np.mean(spent))) if spent else None
        rows.append([*names, *figures, mean_queries, sum(each.value.nb_projected for each in seeds) or None])
    columns = [
        "Model",
        "Defence",
        "Strength",
        "Attack",
        "Radius",
        "Images",
        *_FIGURES.values(),
        "Mean queries",
        "Projected",
    ]
    title = f"Every attack, with each way of counting {measure(run)}"
    table = Table("details", title, "", columns, rows).without_empty_columns()
    table.note = " ".join(f'"{title}" is {MEANINGS[key]}.' for key, title in _FIGURES.items() if title in table.columns)
    table.note += (
        ' Here "images" are the attacked images. A draw is one pass of an image through the model. The brackets hold '
        "95% intervals."
    )
    if "Projected" in table.columns:
        table.note += (
            ' "Projected" counts the examples that lay outside the radius or the pixel range, and were pulled back '
            "inside before they were judged."
        )
    return table


def transfer_table(result: CellResult, number: int) -> Table:
    transfer = result.value

    def entry(source: str, target: str) -> Value:
        return figure(result, lambda value: value.cell(source, target)[0])

    rows = [[source, *(entry(source, target) for target in transfer.names)] for source in transfer.names]
    note = (
        f"Examples are made with {' and '.join(transfer.attacks)} on the row's model, and tried on the column's. Each "
        "figure is the share of images on which they fool the column's model, among the images that both models get "
        f"right.{' The most successful attack counts.' if len(transfer.attacks) > 1 else ''} On the diagonal, the "
        "examples are tried on the model that they were made on."
    )
    if transfer.copied:
        note += (
            f" The exception is {', '.join(transfer.copied)}, where the diagonal tries the examples on a second, "
            "separately trained copy."
        )
    columns = ["Crafted on", *transfer.names]
    return Table(f"transfer-{number}", f"Transfer at {result.cell.radius}", note, columns, rows, is_compact=True)


def ensemble_ranking(result: CellResult) -> dict[str, PValue | None]:
    """The sound attacks on an ensemble, the strongest first, and the test of each other one against it."""
    void = {name for each in result.by_seed.values() for name, outcome in each.value.items() if outcome.void}
    fooled = {name: each.all_members for name, each in result.value.items() if name not in {NO_ATTACK, *void}}
    names = sorted(fooled, key=lambda name: -fooled[name].mean())
    tests = against_leader(fooled[names[0]], [fooled[name] for name in names[1:]]) if names else []
    return dict(zip(names, [None, *tests], strict=False))


def ensemble_table(result: CellResult, number: int) -> Table:
    cell = result.cell
    weights = result.cell.work["weights"]
    tests: dict[str, Value] = {name: p or LEADER for name, p in ensemble_ranking(result).items()}

    def entry(attack: str, column: str) -> Value:
        return figure(result, lambda value: value[attack].shares[column])

    rows = with_best_marked(
        [
            [named_members(attack, cell), *(entry(attack, column) for column in outcome.shares), tests.get(attack)]
            for attack, outcome in result.value.items()
        ]
    )
    columns = ["Attack", *member_names(cell), "All members", "Random member", "Majority", "Consensus", P_COLUMN]
    note = (
        "Each figure is the share of the attacked images on which the attack succeeds, so higher is worse for the "
        'ensemble. The first columns count each member alone, and "All members" counts the images on which all are '
        "fooled at once. The last three count the ensemble when it answers with a member drawn at random, by a "
        "majority vote, or only if all members agree. Each attack may take "
        f"{counted(cell.work['nb_gradients'], 'gradient')} of each member. The weights that SAGA gives the members are "
        f"{', '.join(f'{w:.3g}' for w in weights) if weights else 'equal'}. The leader fools all members most "
        f"often. {PAIRED_TESTS}"
    )
    title = f"Attacks on {cell.model} at {cell.radius}"
    return Table(f"ensemble-attacks-{number}", title, note, columns, rows, is_compact=True)


def _audit_rows(result: CellResult, threat: str) -> list[list[Value]]:
    draws = result.cell.work["draws"]

    def alone(attack: str) -> Value:
        return robust(result, lambda audit: audit[threat].attacks.get(attack))

    found = {attack: alone(attack) for attack in result.value[threat].attacks}
    found["Worst case per image"] = robust(result, lambda audit: audit[threat].worst_case)
    found[f"The same, sent {counted(draws, 'time')}"] = figure(
        result, lambda audit: audit[threat].worst_case.under_persistence(draws)
    )
    return [[threat.replace("_", " "), attack, value] for attack, value in found.items()]


def audit_table(run: Run, result: CellResult, number: int) -> Table:
    cell = result.cell
    rows = [row for threat in result.value.threat_models for row in _audit_rows(result, threat)]
    if result.value.proved is not None:
        rows.append(["any", "Proved", robust(result, lambda audit: audit.proved)])
    threats = [
        f'Under "{n.replace("_", " ")}", the attacker {THREAT_MODELS[n].description}.'
        for n in result.value.threat_models
    ]
    note = f"{' '.join(threats)} Each query attack may spend {counted(result.value.max_queries, 'query')} on an image."
    note += (
        ' "Worst case per image" takes the most successful attack for each image. That attack is chosen on some draws '
        "and scored on others, so by chance a single attack can show a lower figure. The row after it is for an "
        "attacker who sends each example several times, and needs only one wrong answer. All figures are shares of the "
        f"{counted(result.nb_images, 'attacked image')}."
    )
    if result.value.proved is not None:
        note += " No attack can lower the proved figure."
    title = f"Audit of {with_setting(cell.model, cell.shown_setting)} {cell.at_radius}"
    columns = ["Threat model", "Attack", "Robust accuracy"]
    headings = {"Robust accuracy": measure(run).capitalize()}
    return Table(f"audit-{number}", title, note, columns, rows, is_compact=True, shown_as=headings)


def listed_figures(result: CellResult, number: int) -> Table:
    """For a protocol that has no table of its own here."""
    figures = PROTOCOLS[result.cell.kind].figures

    def entry(name: str) -> Value:
        return figure(result, lambda value: figures(value).get(name))

    rows: list[list[Value]] = [[name, entry(name)] for name in figures(result.value)]
    return Table(f"other-{number}", str(result.cell), "The brackets hold 95% intervals.", ["Figure", "Share"], rows)
