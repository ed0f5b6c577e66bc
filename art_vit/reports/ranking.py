"""Putting defences and models in order. A void figure takes no part."""

import functools
from dataclasses import dataclass

import numpy as np

from art_vit.reports.study_tables import attack_title, grouped
from art_vit.studies import Run
from art_vit.studies.figures import clean_results
from art_vit.studies.records import NO_DEFENCE
from art_vit.studies.results import CellResult


@dataclass
class Contender:
    """One setting under the attack that hurts it most. `losses` has the clean accuracy that each image loses."""

    result: CellResult
    held: np.ndarray
    losses: np.ndarray

    @property
    def cost(self) -> float | None:
        return float(self.losses.mean()) if len(self.losses) else None

    @property
    def name(self) -> str:
        cell = self.result.cell
        plain = "the plain ensemble" if "rule" in cell.work["target"] else "the undefended model"
        plain = f"the model {cell.shown_setting}" if cell.saved else plain
        return plain if cell.defence == NO_DEFENCE else cell.setting


def best_of_each_defence(run: Run, results: list[CellResult]) -> list[Contender]:
    """For one model's `results`: each defence's best affordable setting, or else its cheapest. The best comes first.

    Only settings that have met every attack take part, and on the images that all have done. A setting on
    which any attack is void is left out, since that attack might have been its worst.
    """
    settings = grouped(results, lambda result: result.cell.setting)
    nb_attacks = len({attack_title(result.cell) for result in results})
    complete = [each for each in settings.values() if len(each) == nb_attacks and not has_void(each)]
    if not complete:
        return []
    common = functools.reduce(np.intersect1d, (result.columns["image"] for each in complete for result in each))
    if not len(common):
        return []
    clean = clean_results(run)
    contenders = []
    for each in complete:
        held = [result.value.held[np.isin(result.columns["image"], common)] for result in each]
        worst = int(np.argmin([values.mean() for values in held]))
        cell = each[0].cell
        losses = _clean_losses(clean.get((cell.model, NO_DEFENCE)), clean.get((cell.model, cell.setting)))
        contenders.append(Contender(each[worst], held[worst], losses))

    def rank(contender: Contender) -> tuple[float, ...]:
        if not is_affordable(run, contender):
            return 1, contender.cost or 0, 0
        return 0, -round(contender.held.mean(), 9), contender.result.cell.defence != NO_DEFENCE, contender.cost or 0

    best: dict[str, Contender] = {}
    for contender in sorted(contenders, key=rank):
        best.setdefault(contender.result.cell.defence, contender)
    return list(best.values())


def is_affordable(run: Run, contender: Contender) -> bool:
    return contender.cost is None or contender.cost <= run.manifest["study"]["max_clean_cost"] + 1e-9


def _clean_losses(plain: CellResult | None, defended: CellResult | None) -> np.ndarray:
    if plain is None or defended is None:
        return np.zeros(0)
    common = np.intersect1d(plain.columns["image"], defended.columns["image"])
    before, after = (r.columns["clean_correct"][np.isin(r.columns["image"], common)] for r in (plain, defended))
    return (before - after) / plain.cell.work["draws"]


def has_void(results: list[CellResult]) -> bool:
    """Whether a void attack might have been the worst. It cannot where a sound one has left nothing."""
    sound = [result.value for result in results if not result.value.void]
    return len(sound) < len(results) and all(each.held.any() for each in sound)


def held_of_all_images(run: Run, result: CellResult) -> np.ndarray:
    """Scaled to all images where only right ones were attacked, which would favour a model that gets few right."""
    clean = clean_results(run).get((result.cell.model, NO_DEFENCE))
    if clean is None or run.manifest["study"].get("data", {}).get("select") != "correct":
        return result.value.held
    return result.value.held * min(1.0, clean.value.value / max(result.value.clean_accuracy, 1e-9))
