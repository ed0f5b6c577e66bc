"""The tables that compare a run's defences and models, as a paper shows them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from art_vit.evaluation.intervals import OUTDATED, against_leader
from art_vit.plurals import counted
from art_vit.reports.study_tables import LEADER, P_COLUMN, PAIRED_TESTS, THREATS, figure, measure, robust
from art_vit.reports.tables import Entry, Table, Value, with_best_marked
from art_vit.studies import Run
from art_vit.studies.figures import clean_results, has_proof
from art_vit.studies.protocols.attack_work import is_unaware, query_budget
from art_vit.studies.ranking import (
    Contender,
    attack_title,
    common_images,
    common_seeds,
    comparisons,
    contests,
    is_affordable,
    ranked,
    subject_of,
)
from art_vit.studies.results import CellResult, grouped

_NAMES = ["Model", "Defence"]
_WORST_CASE = "Worst case"


def summary_tables(run: Run) -> list[Table]:
    """One for each kind of attack, one for all kinds together, and one for the clean accuracy of whatever is left."""
    run = run.mean
    tables = [
        _comparison(run, group, f"summary-{number}", THREATS[group[0].cell.threat])
        for number, group in enumerate(comparisons(run), 1)
    ]
    mixed = [group for group in comparisons(run, by_threat=False) if len({r.cell.threat for r in group}) > 1]
    tables += [_comparison(run, group, f"overall-{number}", "all attacks") for number, group in enumerate(mixed, 1)]
    attacked = set(map(subject_of, run.attacks))
    rest: list[list[Value]] = [
        [result.cell.model, result.cell.shown_setting, figure(result, lambda value: value)]
        for setting, result in clean_results(run).items()
        if setting not in attacked
    ]
    return [*tables, Table("clean", "Clean accuracy", "", [*_NAMES, "Clean accuracy"], rest, is_compact=True)]


def _comparison(run: Run, group: list[CellResult], name: str, attacks: str) -> Table:
    """The rows of one contest stand together, and its best figures are marked."""
    cells = {attack_title(result.cell): result.cell for result in group}
    places = {cell.radius: cell.at_radius for cell in cells.values()}
    settings = grouped(group, subject_of)
    clean = {key: figure(result, lambda value: value) for key, result in clean_results(run).items() if key in settings}
    columns: dict[str, Mapping[tuple[str, str], Value]] = {"Clean accuracy": clean}
    for title, results in grouped(group, lambda result: attack_title(result.cell)).items():
        columns[title] = {subject_of(result): robust(result) for result in results if result.facts}
    if len(cells) > 1:
        columns[_WORST_CASE] = {key: _worst_case(run, results) for key, results in settings.items()}
    if tests := dict(_tests(run, group)):
        columns[P_COLUMN] = tests
    proofs = [each for each in run.results if has_proof(each) and subject_of(each) in settings]
    for radius, results in grouped(
        [each for each in proofs if each.cell.radius in places], lambda r: r.cell.radius
    ).items():
        columns[f"Proved, {radius}"] = {subject_of(each): robust(each, lambda audit: audit.proved) for each in results}
    rows: dict[tuple[str, str], list[Value]] = {
        key: [key[0], results[0].cell.shown_setting, *(column.get(key) for column in columns.values())]
        for key, results in settings.items()
    }
    for contest in contests(group):
        keys = list(grouped(contest, subject_of))
        # A row that has met fewer attacks must not win by that.
        is_fair = len({frozenset(attack_title(result.cell) for result in settings[key]) for key in keys}) == 1
        unmarked = None if is_fair else [*_NAMES, *columns].index(_WORST_CASE)
        rows.update(zip(keys, with_best_marked([rows[key] for key in keys], unmarked), strict=True))
    title = f"Clean accuracy and {measure(run)} under {attacks}"
    short = {"Clean accuracy": "Clean"}
    if len(places) == 1:
        ((radius, at_radius),) = places.items()
        title += f" {at_radius}"
        short |= {own: own.removesuffix(f", {radius}") for own in columns if own not in short}
    note = " ".join(_notes(run, group, list(columns)))
    return Table(name, title, note, [*_NAMES, *columns], list(rows.values()), is_compact=True, shown_as=short)


def _worst_case(run: Run, results: list[CellResult]) -> Entry | None:
    if not all(result.facts for result in results) or not common_seeds(results):
        return None
    entry = Entry.over_seeds(Contender(run, results, common_images(results)).shares)
    return replace(entry, mark=entry.mark or OUTDATED) if any(result.is_outdated for result in results) else entry


def _tests(run: Run, group: list[CellResult]) -> Iterator[tuple[tuple[str, str], Value]]:
    for contest in contests(group):
        contenders = ranked(run, contest)
        if len(contenders) > 1 and is_affordable(run, contenders[0]):
            leader, *others = contenders
            tests: list[Value] = [LEADER, *against_leader(leader.held, [each.held for each in others])]
            yield from zip((subject_of(each.result) for each in contenders), tests, strict=True)


def _notes(run: Run, group: list[CellResult], columns: list[str]) -> Iterator[str]:
    study = run.manifest["study"]
    only_correct = study.get("data", {}).get("select") == "correct"
    which = "that every model gets right with no added defence" if only_correct else "chosen at random"
    nb_clean = max((result.nb_planned for result in clean_results(run).values()), default=0)
    yield (
        f"The attacks ran on {counted(group[0].nb_planned, 'image')} {which}. Their figures are the shares that stay "
        f"right, on fresh draws of a random model. Clean accuracy is of {counted(nb_clean, 'image')} chosen at random."
    )
    if not all(result.is_complete and len(result.by_seed) == len(study.get("seeds") or [0]) for result in group):
        yield "The run is partial, so some figures rest on fewer images or seeds."
    limits = {result.cell.attack: query_budget(result.cell) for result in group}
    if attacks := grouped([attack for attack in limits if limits[attack]], limits.get):
        budgets = "; ".join(f"{limit:,} for {', '.join(names)}" for limit, names in attacks.items())
        yield f"The most queries on one image are {budgets}."
    if _WORST_CASE in columns:
        yield (
            "The worst case takes each image's most successful attack, or where the answers vary, the strongest attack."
        )
    if P_COLUMN in columns:
        yield (
            "The leader is the most robust row, among a model's defences that cost at most "
            f"{study['max_clean_cost'] * 100:g} points of clean accuracy, here or on the images that chose their "
            f"strength. Without defences, it is the most robust model. {PAIRED_TESTS}"
        )
    if any(name.startswith("Proved, ") for name in columns):
        yield "A better attack can lower every robust accuracy but the proved one."
    if unaware := list(dict.fromkeys(result.cell.attack for result in group if result.facts and is_unaware(result))):
        yield f"On a random model, {' and '.join(unaware)} may give far too high a figure, by ignoring the randomness."
