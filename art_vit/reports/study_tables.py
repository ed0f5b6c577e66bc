"""The tables of a run."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from typing import Any, TypeVar

import numpy as np

from art_vit.evaluation import Evaluation, Share
from art_vit.evaluation.attackers import ALL_THREAT_MODELS
from art_vit.evaluation.intervals import OUTDATED
from art_vit.evaluation.results import MEANINGS
from art_vit.reports.tables import Robust, Table, Value
from art_vit.studies import Run
from art_vit.studies.protocols import PROTOCOLS
from art_vit.studies.protocols.attack import query_budget
from art_vit.studies.protocols.ensemble_attacks import member_names, named_members
from art_vit.studies.records import NO_DEFENCE, Cell
from art_vit.studies.results import CellResult

T = TypeVar("T")
THREATS = {"queries": "query attacks", "gradients": "gradient attacks", "surrogate": "attacks from another model"}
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


def clean_results(run: Run) -> dict[tuple[str, str], CellResult]:
    """By model and setting."""
    return {(result.cell.model, result.cell.setting): result for result in run.select("clean")}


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
    attacked = [result for result in run.results if result.cell.kind == "attack"]
    for own in grouped(attacked, lambda r: (r.cell.model, r.cell.threat)).values():
        titles = {attack_title(result.cell) for result in own}
        meets = [any(attack_title(result.cell) in titles for result in group) for group in groups]
        joined = [result for group in itertools.compress(groups, meets) for result in group]
        groups = [*(group for group, met in zip(groups, meets, strict=True) if not met), joined + own]
    return sorted(groups, key=lambda group: (not has_defences(group), group[0].cell.threat != "queries"))


def has_defences(results: list[CellResult]) -> bool:
    return any(result.cell.defence != NO_DEFENCE for result in results)


def summary_tables(run: Run) -> list[Table]:
    """One for each group of `comparisons`, and one for the clean accuracy of whatever is in none."""
    clean, tables = {key: result.value for key, result in clean_results(run).items()}, []
    note = (
        "Under each attack stands the robust accuracy: the share of attacked images on which the attack fails, as a "
        "mean over fresh draws, and beside it the clean accuracy of those same images. The column of clean accuracy "
        "is of images that were chosen without regard to the answers. In brackets, 95% intervals."
    )
    unshown = dict(clean)
    for number, group in enumerate(comparisons(run), 1):
        titles, rows = list(grouped(group, lambda r: attack_title(r.cell))), []
        for key, results in grouped(group, lambda r: (r.cell.model, r.cell.setting)).items():
            figures = {attack_title(r.cell): robust(r.value, r) for r in results if r.facts}
            unshown.pop(key, None)
            rows.append([key[0], results[0].cell.shown_setting, clean.get(key), *map(figures.get, titles)])
        title = f"Clean and robust accuracy under {THREATS[group[0].cell.threat]}"
        tables.append(Table(f"summary-{number}", title, f"{note}{_budgets(group)}", [*_CLEAN_COLUMNS, *titles], rows))
    rest = [[key[0], clean_results(run)[key].cell.shown_setting, value] for key, value in unshown.items()]
    return [*tables, Table("clean", "Clean accuracy", "In brackets, 95% intervals.", _CLEAN_COLUMNS, rest)]


def _budgets(results: list[CellResult]) -> str:
    limits = {r.cell.attack: query_budget(r.cell) for r in results}
    attacks = grouped([attack for attack in limits if limits[attack]], limits.get)
    text = "; ".join(f"{limit:,} for {', '.join(names)}" for limit, names in attacks.items())
    return f" Queries for each image, at most: {text}." if text else ""


def detail_table(run: Run) -> Table:
    rows: list[list[Value]] = []
    for result in run.select("attack"):
        cell, shares, spent = result.cell, result.value.shares, result.columns.get("queries")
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
    table = Table("details", "Every attack, by every measure", "", columns, rows).without_empty_columns()
    table.note = " ".join(f"{title}: {MEANINGS[key]}." for key, title in _FIGURES.items() if title in table.columns)
    if "Projected" in table.columns:
        table.note += " Projected: the examples that lay outside the radius or the range, and were pulled back inside."
    return table


def transfer_table(result: CellResult, number: int) -> Table:
    transfer = result.value
    rows = [
        [source, *(marked(transfer.cell(source, target)[0], result) for target in transfer.names)]
        for source in transfer.names
    ]
    copies = f", but for {', '.join(transfer.copied)} it is a second, separately trained copy" * bool(transfer.copied)
    note = (
        f"The success of the best of {', '.join(transfer.attacks)}, crafted on the row's model and tried on the "
        f"column's, among the images that both get right. The diagonal is the white-box attack{copies}."
    )
    return Table(f"transfer-{number}", f"Transfer, {result.cell.radius}", note, ["Crafted on", *transfer.names], rows)


def ensemble_table(result: CellResult, number: int) -> Table:
    cell, weights = result.cell, result.cell.work["weights"]
    rows: list[list[Value]] = [
        [named_members(attack, cell), *(marked(share, result) for share in outcome.shares.values())]
        for attack, outcome in result.value.items()
    ]
    columns = ["Attack", *member_names(cell), "All members", "Random member", "Majority", "Consensus"]
    note = (
        f"Attack success, so higher is worse for the ensemble. Each attack has {cell.work['nb_gradients']} gradients "
        f"for each member. SAGA's weights are {', '.join(f'{w:.3g}' for w in weights) if weights else 'equal'}."
    )
    return Table(f"ensemble-attacks-{number}", f"Attacks on {cell.model}, {cell.radius}", note, columns, rows)


def audit_table(result: CellResult, number: int) -> Table:
    cell, rows = result.cell, []
    for name, threat in result.value.threat_models.items():
        worst = threat.worst_case
        found: dict[str, Share] = {attack: robust(each, result) for attack, each in threat.attacks.items()}
        found["Worst case per image"] = robust(worst, result)
        found[f"The same, sent {worst.draws} times"] = robust(worst, result, worst.under_persistence(worst.draws))
        rows += [[name.replace("_", " "), attack, value] for attack, value in found.items()]
    threats = [
        f"{n.replace('_', ' ').capitalize()}: the attacker {ALL_THREAT_MODELS[n]}." for n in result.value.threat_models
    ]
    note = f"{' '.join(threats)} Each query attack has {result.value.max_queries:,} queries."
    note += " The worst case is chosen on some draws and scored on others, so by chance one attack can lie below it."
    title = f"Audit of {cell.model}, defence {cell.shown_setting}, {cell.radius}"
    return Table(f"audit-{number}", title, note, ["Threat model", "Attack", "Robust accuracy"], rows)


def listed_figures(result: CellResult, number: int) -> Table:
    """For a protocol that has no table of its own here."""
    figures = PROTOCOLS[result.cell.kind].figures(result.value)
    rows: list[list[Value]] = [[name, marked(share, result)] for name, share in figures.items()]
    return Table(f"other-{number}", str(result.cell), "In brackets, 95% intervals.", ["Figure", "Share"], rows)
