"""Putting defences and models in order. A void figure takes no part."""

import functools
import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from art_vit.evaluation.intervals import Share, share
from art_vit.evaluation.joining import strongest, void_reasons_of
from art_vit.studies.figures import clean_results, is_useless, judged, masking_reasons_of
from art_vit.studies.records import NO_DEFENCE, Cell
from art_vit.studies.results import CellResult, Run, grouped


@dataclass(eq=False)
class Contender:
    """One setting of a model, with its `results` under each attack, on those `images` that all have done."""

    run: Run
    results: list[CellResult]
    images: np.ndarray

    @cached_property
    def losses(self) -> np.ndarray:
        return clean_losses(self.run, *self.results[0].cell.subject)

    @cached_property
    def held_by_seed(self) -> dict[int | None, np.ndarray]:
        """Each image's worst case over the attacks."""
        found = {}
        for seed in common_seeds(self.results):
            held = np.stack([self._held(result.by_seed[seed]) for result in self.results])
            found[seed] = held[strongest(held, 1), np.arange(held.shape[1])]
        return found

    @cached_property
    def void(self) -> list[str]:
        """Why, under any seed. An attack that ignores a model's noise is ranked all the same, as the papers do."""
        reasons = []
        for seed, held in self.held_by_seed.items():
            results = [result.by_seed[seed] for result in self.results]
            found = [each._replace(void=each.value.void) for result in results for each in judged(result)]
            reasons += void_reasons_of(found, held)
            if held.any():
                reasons += [text for result in results for text in masking_reasons_of(self.run, result.cell)]
        return reasons

    @cached_property
    def held(self) -> np.ndarray:
        """The mean over the seeds. They share their images, so an image, and not a seed, is one sample."""
        return np.mean(list(self.held_by_seed.values()), axis=0).round(12)

    @property
    def shares(self) -> dict[int | None, Share]:
        return {seed: share(held, bool(self.void)) for seed, held in self.held_by_seed.items()}

    @cached_property
    def result(self) -> CellResult:
        """Of the single attack that hurts it most."""
        return min(self.results, key=lambda result: (self._held(result).mean(), is_void(result)))

    @property
    def is_of_one_attack(self) -> bool:
        return np.isclose(self.held.mean(), self._held(self.result).mean()).item()

    @property
    def cost(self) -> float | None:
        return float(self.losses.mean()) if len(self.losses) else None

    @property
    def name(self) -> str:
        cell = self.result.cell
        plain = "the plain ensemble" if "rule" in cell.work["target"] else "the undefended model"
        plain = f"the model {cell.shown_setting}" if cell.saved else plain
        return plain if cell.defence == NO_DEFENCE else cell.setting

    def _held(self, result: CellResult) -> np.ndarray:
        return result.value.held[np.isin(result.columns["image"], self.images)]


def attack_title(cell: Cell) -> str:
    return f"{cell.attack}, {cell.radius}"


def subject_of(result: CellResult) -> tuple[str, str]:
    return result.cell.subject


def comparisons(run: Run, *, by_threat: bool = True) -> list[list[CellResult]]:
    """The attack cells, done or not, in groups: models belong together where they meet the same attack.

    Groups that compare defences come first, and then those under queries.

    :param by_threat: Query and gradient attacks stay apart.
    """
    groups: list[list[CellResult]] = []
    for own in grouped(run.attacks, lambda r: (r.cell.model, r.cell.threat if by_threat else "")).values():
        titles = {attack_title(result.cell) for result in own}
        meets = [any(attack_title(result.cell) in titles for result in group) for group in groups]
        joined = [result for group in itertools.compress(groups, meets) for result in group]
        groups = [*(group for group, met in zip(groups, meets, strict=True) if not met), joined + own]
    return sorted(groups, key=lambda group: (not _has_defences(group), group[0].cell.threat != "queries"))


def contests(group: list[CellResult]) -> list[list[CellResult]]:
    """The results that are ranked together: each model's settings, or where there is no defence, all the models."""
    models = list(grouped([result for result in group if result.facts], lambda r: r.cell.model).values())
    # Where some are unfinished, the models would not be compared on the same images and attacks.
    return [group] if not _has_defences(group) and all(result.is_complete for result in group) else models


def _has_defences(results: list[CellResult]) -> bool:
    return any(result.cell.defence != NO_DEFENCE for result in results)


def common_seeds(results: list[CellResult]) -> list[int | None]:
    return [seed for seed in results[0].by_seed if all(seed in result.by_seed for result in results)]


def common_images(results: list[CellResult]) -> np.ndarray:
    return functools.reduce(np.intersect1d, (result.columns["image"] for result in results))


def ranked(run: Run, results: list[CellResult]) -> list[Contender]:
    """The settings of one of the `contests`. The most robust comes first, and those that cost too much come last.

    Only settings that have met every attack take part, and on the images that all have done. A setting whose worst
    case is void is left out.
    """
    nb_attacks = len({attack_title(result.cell) for result in results})
    is_of_models = len({result.cell.model for result in results}) > 1
    complete = [
        each
        for each in grouped(results, subject_of).values()
        if len(each) == nb_attacks and common_seeds(each) and not why_void(run, each)
        if not (is_of_models and is_useless(run, each[0].cell.model))
    ]
    images = common_images(list(itertools.chain(*complete))) if complete else np.zeros(0)

    def rank(contender: Contender) -> tuple[float, ...]:
        if not is_affordable(run, contender):
            return 1, contender.cost or 0, 0
        held = share_of_all_images(run, contender) if is_of_models else contender.held.mean()
        return 0, -round(held, 9), contender.result.cell.defence != NO_DEFENCE, contender.cost or 0

    contenders = [Contender(run, each, images) for each in complete]
    return sorted(contenders, key=rank) if len(images) else []


def best_of_each_defence(contenders: list[Contender]) -> list[Contender]:
    """From `ranked` settings: each defence's best affordable one, or else its cheapest."""
    return [own[0] for own in grouped(contenders, lambda each: each.result.cell.defence).values()]


def is_affordable(run: Run, contender: Contender) -> bool:
    """A strength that `max_drop` chose counts by that limit too, or chance in its measured cost could unrank it."""
    subject = contender.result.cell.subject
    chosen = run.manifest.get("strengths", [])
    limits = [each["max_drop"] for each in chosen if (each["model"], each["setting"]) == subject]
    return min([contender.cost or 0, *limits]) <= run.manifest["study"]["max_clean_cost"] + 1e-9


def clean_losses(run: Run, model: str, setting: str) -> np.ndarray:
    """The clean accuracy that each image loses to a defence. Empty where that has not been measured."""
    clean = clean_results(run)
    pair = [clean[key] for key in ((model, NO_DEFENCE), (model, setting)) if key in clean]
    if len(pair) < 2:
        return np.zeros(0)
    before, after = (r.columns["clean_correct"][np.isin(r.columns["image"], common_images(pair))] for r in pair)
    return (before - after) / pair[0].cell.work["draws"]


def is_void(result: CellResult) -> bool:
    """Under any seed."""
    return any(each.value.void for each in result.by_seed.values())


def why_void(run: Run, results: list[CellResult]) -> list[str]:
    """What voids the worst case of any one setting among these results."""
    settings = grouped(results, subject_of).values()
    return [reason for each in settings for reason in Contender(run, each, common_images(each)).void]


def share_of_all_images(run: Run, contender: Contender) -> float:
    """Scaled to all images where only right ones were attacked, which would favour a model that gets few right."""
    result = contender.result
    clean = clean_results(run).get((result.cell.model, NO_DEFENCE))
    if clean is None or run.manifest["study"].get("data", {}).get("select") != "correct":
        return contender.held.mean()
    return contender.held.mean() * min(1.0, clean.value.value / max(result.value.clean_accuracy, 1e-9))
