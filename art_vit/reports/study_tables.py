"""The tables of a run."""

import numpy as np

from art_vit.evaluation import Share
from art_vit.evaluation.audits import THREAT_MODELS
from art_vit.evaluation.results import MEANINGS
from art_vit.reports.tables import Table, Value
from art_vit.studies import Run
from art_vit.studies.cells import Cell
from art_vit.studies.results import CellResult

_FIGURES = {
    "robust_accuracy": "Robust accuracy",
    "robust_accuracy_if_correct": "If right at first",
    "robust_accuracy_all_draws": "On all draws",
    "robust_accuracy_attacker_view": "Attacker's view",
    "target_hit_rate": "Target hit",
}


def attack_title(cell: Cell) -> str:
    return f"{cell.attack}, {cell.radius}"


def clean_results(run: Run) -> dict[tuple[str, str], CellResult]:
    """By model and setting."""
    return {(result.cell.model, result.cell.setting): result for result in run.select("clean")}


def member_names(cell: Cell) -> list[str]:
    return [
        "+".join([member["model"], *(defence["name"] for defence in member["defences"])])
        for member in cell.work["target"]["members"]
    ]


def named_members(attack: str, cell: Cell) -> str:
    stem, found, index = attack.rpartition(" on member ")
    return f"{stem} on {member_names(cell)[int(index)]}" if found else attack


def summary_table(run: Run) -> Table:
    attacked = {(r.cell.model, r.cell.setting, attack_title(r.cell)): r.value for r in run.select("attack")}
    titles = list(dict.fromkeys(title for _, _, title in attacked))
    clean, rows = clean_results(run), []
    keys = list(dict.fromkeys([*clean, *(key[:2] for key in attacked)]))
    models = [model for model, _ in keys]
    for key in sorted(keys, key=lambda key: models.index(key[0])):
        robust = [attacked[*key, t].shares["robust_accuracy"] if (*key, t) in attacked else None for t in titles]
        rows.append([*key, clean[key].value if key in clean else None, *robust])
    note = (
        "Under each attack stands the robust accuracy: the share of attacked images on which the attack fails, as a "
        "mean over fresh draws. In brackets, 95% intervals."
    )
    return Table("summary", "Clean and robust accuracy", note, ["Model", "Defence", "Clean accuracy", *titles], rows)


def detail_table(run: Run) -> Table:
    rows: list[list[Value]] = []
    for result in run.select("attack"):
        cell, shares, spent = result.cell, result.value.shares, result.columns.get("queries")
        names: list[Value] = [cell.model, cell.defence, cell.strength, cell.attack, cell.radius, result.nb_images]
        rows.append([*names, *map(shares.get, _FIGURES), None if spent is None else round(float(np.mean(spent)))])
    columns = ["Model", "Defence", "Strength", "Attack", "Radius", "Images", *_FIGURES.values(), "Mean queries"]
    table = Table("details", "Every attack, by every measure", "", columns, rows).without_empty_columns()
    table.note = " ".join(f"{title}: {MEANINGS[key]}." for key, title in _FIGURES.items() if title in table.columns)
    return table


def transfer_table(result: CellResult, number: int) -> Table:
    transfer = result.value
    rows = [[source, *(transfer.cell(source, target)[0] for target in transfer.names)] for source in transfer.names]
    copies = f", but for {', '.join(transfer.copied)} it is a second, separately trained copy" * bool(transfer.copied)
    note = (
        f"The success of the best of {', '.join(transfer.attacks)}, crafted on the row's model and tried on the "
        f"column's, among the images that both get right. The diagonal is the white-box attack{copies}."
    )
    return Table(f"transfer-{number}", f"Transfer, {result.cell.radius}", note, ["Crafted on", *transfer.names], rows)


def ensemble_table(result: CellResult, number: int) -> Table:
    cell, weights = result.cell, result.cell.work["weights"]
    rows = [[named_members(attack, cell), *outcome.shares.values()] for attack, outcome in result.value.items()]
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
        found: dict[str, Share] = {attack: each.shares["robust_accuracy"] for attack, each in threat.attacks.items()}
        found["Worst case per image"] = worst.shares["robust_accuracy"]
        found[f"The same, sent {worst.draws} times"] = worst.under_persistence(worst.draws)
        rows += [[name.replace("_", " "), attack, value] for attack, value in found.items()]
    threats = [
        f"{n.replace('_', ' ').capitalize()}: the attacker {THREAT_MODELS[n]}." for n in cell.work["threat_models"]
    ]
    note = f"{' '.join(threats)} Each query attack has {cell.work['max_queries']:,} queries."
    note += " The worst case is chosen on some draws and scored on others, so by chance one attack can lie below it."
    title = f"Audit of {cell.model}, defence {cell.setting}, {cell.radius}"
    return Table(f"audit-{number}", title, note, ["Threat model", "Attack", "Robust accuracy"], rows)
