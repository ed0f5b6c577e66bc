"""The tables of a run."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from typing import Any, TypeVar

import numpy as np

from art_vit.evaluation import Evaluation, Share
from art_vit.evaluation.intervals import OUTDATED
from art_vit.evaluation.results import MEANINGS
from art_vit.plurals import counted
from art_vit.reports.tables import Robust, Table, Value
from art_vit.studies import Run
from art_vit.studies.figures import clean_results
from art_vit.studies.protocols import PROTOCOLS
from art_vit.studies.protocols.attack_work import query_budget
from art_vit.studies.protocols.ensemble_attacks import member_names, named_members
from art_vit.studies.records import NO_DEFENCE, Cell
from art_vit.studies.results import CellResult
from art_vit.threats import THREAT_MODELS

T = TypeVar("T")
THREATS = {
    "queries": "query attacks",
    "gradients": "gradient attacks",
    "surrogate": "attacks from another model",
    "weights": "attacks with the undefended weights",
}
_INTERVALS = "The brackets hold 95% intervals."
_CLEAN_COLUMNS = ["Model", "Defence", "Clean accuracy"]
_FIGURES = {
    "clean_accuracy": "Clean accuracy",
    "robust_accuracy": "Robust accuracy",
    "robust_accuracy_if_correct": "If right at first",
    "robust_accuracy_all_draws": "On all draws",
    "robust_accuracy_attacker_view": "Attacker's view",
    "target_hit_rate": "Target hit",
}


def grouped(items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def attack_title(cell: Cell) -> str:
    return f"{cell.attack}, {cell.radius}"


def with_setting(model: str, setting: str) -> str:
    if setting == NO_DEFENCE:
        return f"{model} with no defence"
    return f"{model} {setting}" if setting.startswith("as saved") else f"{model} with {setting}"


def marked(share: Share, result: CellResult) -> Share:
    return replace(share, mark=OUTDATED) if result.is_outdated and not share.mark else share


def robust(evaluation: Evaluation, result: CellResult, share: Share | None = None) -> Robust:
    """The evaluation's robust accuracy, or another `share` of the same images, beside their clean accuracy."""
    return Robust(
        **asdict(marked(share or evaluation.shares["robust_accuracy"], result)), clean=evaluation.clean_accuracy
    )


def comparisons(run: Run) -> list[list[CellResult]]:
    """The attack cells, done or not, in groups: models belong together where they meet the same attack.

    Query and gradient attacks stay apart. Groups that compare defences come first, and then those under queries.
    """
    groups: list[list[CellResult]] = []
    for own in grouped(run.attacks, lambda r: (r.cell.model, r.cell.threat)).values():
        titles = {attack_title(result.cell) for result in own}
        meets = [any(attack_title(result.cell) in titles for result in group) for group in groups]
        joined = [result for group in itertools.compress(groups, meets) for result in group]
        groups = [*(group for group, met in zip(groups, meets, strict=True) if not met), joined + own]
    return sorted(groups, key=lambda group: (not has_defences(group), group[0].cell.threat != "queries"))


def has_defences(results: list[CellResult]) -> bool:
    return any(result.cell.defence != NO_DEFENCE for result in results)


def summary_tables(run: Run) -> list[Table]:
    """One for each group of `comparisons`, and one for the clean accuracy of whatever is in none."""
    clean = {key: result.value for key, result in clean_results(run).items()}
    tables = []
    note = (
        "Each attack's column gives the robust accuracy, which is the share of the attacked images on which the attack "
        "fails. For a random model it is a mean over fresh draws, which are passes that the attacker has not seen. The "
        'figure marked "clean" is the accuracy on the same images with no attack. The column "Clean accuracy" is '
        f"measured on images that were chosen without regard to the answers. {_INTERVALS}"
    )
    unshown = dict(clean)
    for number, group in enumerate(comparisons(run), 1):
        titles = list(grouped(group, lambda r: attack_title(r.cell)))
        rows = []
        for key, results in grouped(group, lambda r: (r.cell.model, r.cell.setting)).items():
            figures = {attack_title(r.cell): robust(r.value, r) for r in results if r.facts}
            unshown.pop(key, None)
            rows.append([key[0], results[0].cell.shown_setting, clean.get(key), *map(figures.get, titles)])
        title = f"Clean and robust accuracy under {THREATS[group[0].cell.threat]}"
        tables.append(Table(f"summary-{number}", title, f"{note}{_budgets(group)}", [*_CLEAN_COLUMNS, *titles], rows))
    rest = [[key[0], clean_results(run)[key].cell.shown_setting, value] for key, value in unshown.items()]
    return [*tables, Table("clean", "Clean accuracy", _INTERVALS, _CLEAN_COLUMNS, rest)]


def _budgets(results: list[CellResult]) -> str:
    limits = {r.cell.attack: query_budget(r.cell) for r in results}
    attacks = grouped([attack for attack in limits if limits[attack]], limits.get)
    text = "; ".join(f"{limit:,} for {', '.join(names)}" for limit, names in attacks.items())
    return f" The most queries that an attack may spend on one image are {text}." if text else ""


def detail_table(run: Run) -> Table:
    rows: list[list[Value]] = []
    for result in run.select("attack"):
        cell = result.cell
        shares = result.value.shares
        spent = result.columns.get("queries")
        defence = cell.shown_setting if cell.saved else cell.defence
        names: list[Value] = [cell.model, defence, cell.strength, cell.attack, cell.radius, result.nb_images]
        figures = [marked(shares[key], result) if key in shares else None for key in _FIGURES]
        mean_queries = None if spent is None else round(float(np.mean(spent)))
        rows.append([*names, *figures, mean_queries, result.value.nb_projected or None])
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
    table = Table(
        "details", "Every attack, with each way of counting robust accuracy", "", columns, rows
    ).without_empty_columns()
    table.note = " ".join(f'"{title}" is {MEANINGS[key]}.' for key, title in _FIGURES.items() if title in table.columns)
    table.note += ' Here "images" are the attacked images. A draw is one pass of an image through the model.'
    if "Projected" in table.columns:
        table.note += (
            ' "Projected" counts the examples that lay outside the radius or the pixel range, and were pulled back '
            "inside before they were judged."
        )
    return table


def transfer_table(result: CellResult, number: int) -> Table:
    transfer = result.value
    rows = [
        [source, *(marked(transfer.cell(source, target)[0], result) for target in transfer.names)]
        for source in transfer.names
    ]
    copies = (
        f" The exception is {', '.join(transfer.copied)}, where the diagonal tries the examples on a second, "
        "separately trained copy."
    ) * bool(transfer.copied)
    note = (
        f"Examples are made with {' and '.join(transfer.attacks)} on the row's model, and tried on the column's. Each "
        "figure is the share of images on which they fool the column's model, among the images that both models get "
        f"right.{' The most successful attack counts.' * (len(transfer.attacks) > 1)} On the diagonal, the examples "
        f"are tried on the model that they were made on.{copies}"
    )
    return Table(f"transfer-{number}", f"Transfer at {result.cell.radius}", note, ["Crafted on", *transfer.names], rows)


def ensemble_table(result: CellResult, number: int) -> Table:
    cell = result.cell
    weights = result.cell.work["weights"]
    rows: list[list[Value]] = [
        [named_members(attack, cell), *(marked(share, result) for share in outcome.shares.values())]
        for attack, outcome in result.value.items()
    ]
    columns = ["Attack", *member_names(cell), "All members", "Random member", "Majority", "Consensus"]
    note = (
        "Each figure is the share of the attacked images on which the attack succeeds, so higher is worse for the "
        'ensemble. The first columns count each member alone, and "All members" counts the images on which all are '
        "fooled at once. The last three count the ensemble when it answers with a member drawn at random, by a "
        "majority vote, or only if all members agree. Each attack may take "
        f"{counted(cell.work['nb_gradients'], 'gradient')} of each member. The weights that SAGA gives the members are "
        f"{', '.join(f'{w:.3g}' for w in weights) if weights else 'equal'}."
    )
    return Table(f"ensemble-attacks-{number}", f"Attacks on {cell.model} at {cell.radius}", note, columns, rows)


def audit_table(result: CellResult, number: int) -> Table:
    cell = result.cell
    rows = []
    for name, threat in result.value.threat_models.items():
        worst = threat.worst_case
        found: dict[str, Share] = {attack: robust(each, result) for attack, each in threat.attacks.items()}
        found["Worst case per image"] = robust(worst, result)
        found[f"The same, sent {counted(worst.draws, 'time')}"] = robust(
            worst, result, worst.under_persistence(worst.draws)
        )
        rows += [[name.replace("_", " "), attack, value] for attack, value in found.items()]
    threats = [
        f'Under "{n.replace("_", " ")}", the attacker {THREAT_MODELS[n].description}.'
        for n in result.value.threat_models
    ]
    note = f"{' '.join(threats)} Each query attack may spend {counted(result.value.max_queries, 'query')} on an image."
    note += (
        ' "Worst case per image" takes the most successful attack for each image. That attack is chosen on some draws '
        "and scored on others, so by chance a single attack can show a lower figure. The row after it is for an "
        "attacker who sends each example several times, and needs only one wrong answer. All figures are shares of the "
        'attacked images, and "clean" is the accuracy on those images with no attack.'
    )
    title = f"Audit of {with_setting(cell.model, cell.shown_setting)} at {cell.radius}"
    return Table(f"audit-{number}", title, note, ["Threat model", "Attack", "Robust accuracy"], rows)


def listed_figures(result: CellResult, number: int) -> Table:
    """For a protocol that has no table of its own here."""
    figures = PROTOCOLS[result.cell.kind].figures(result.value)
    rows: list[list[Value]] = [[name, marked(share, result)] for name, share in figures.items()]
    return Table(f"other-{number}", str(result.cell), _INTERVALS, ["Figure", "Share"], rows)
