"""What a run found, in plain words."""

import functools
from dataclasses import dataclass

import numpy as np
from scipy import stats

from art_vit.evaluation import paired_p_value
from art_vit.evaluation.intervals import share
from art_vit.evaluation.transfer import Transfer
from art_vit.reports.cautions import ignores_randomness
from art_vit.reports.study_tables import (
    THREATS,
    attack_title,
    clean_results,
    comparisons,
    grouped,
    has_defences,
    named_members,
)
from art_vit.studies import Run
from art_vit.studies.cells import NO_DEFENCE
from art_vit.studies.results import CellResult
from art_vit.studies.worker import NO_ATTACK

_SINGLE_DRAWS = "The attack did not average over the model's randomness, so one that does may leave less."
_AUDITED = {"queries": "queries alone", "public_weights": "the public weights", "white_box": "white-box access"}


@dataclass
class Finding:
    subject: str
    headline: str
    detail: str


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
        return plain if cell.defence == NO_DEFENCE else cell.setting


def scope(run: Run) -> str:
    """What the figures are shares of."""
    study, sets = run.manifest["study"], run.manifest["image_sets"]
    which = "the undefended model gets" if len(study["models"]) == 1 else "all the undefended models get"
    chosen = f" that {which} right" if study["data"]["select"] == "correct" else ", right or wrong at first"
    text = (
        f"Attacks ran on {len(sets['attacked']['indices']):,} images{chosen}, and robust accuracy is a share of those. "
        f"Clean accuracy is measured on {len(sets['clean']['indices']):,} images chosen without regard to the answers."
    )
    if labeller := run.manifest["labelled_by"]:
        text += f" The images are model-labelled, so accuracy means agreeing with the undefended {labeller}."
    return text


def findings(run: Run) -> list[Finding]:
    found = []
    for group in comparisons(run):
        models = list(grouped([result for result in group if result.facts], lambda r: r.cell.model).values())
        # Where some are unfinished, the models would not be compared on the same images and attacks.
        if len(models) > 1 and not has_defences(group) and all(result.is_complete for result in group):
            found.append(_of_models(models))
        else:
            found += [_of_defences(run, results) for results in models]
    found += map(_of_audit, run.select("audit"))
    found += [_of_transfer(run, result) for result in run.select("transfer") if len(result.value.names) > 1]
    return found + [_of_ensemble_attacks(result) for result in run.select("ensemble_attacks")]


def best_of_each_defence(run: Run, results: list[CellResult]) -> list[Contender]:
    """For one model's `results`: each defence's best affordable setting, or else its cheapest. The best comes first.

    Only settings that have met every attack take part, and on the images that all have done.
    """
    settings = grouped(results, lambda result: result.cell.setting)
    nb_attacks = len({attack_title(result.cell) for result in results})
    complete = [each for each in settings.values() if len(each) == nb_attacks]
    if not complete:
        return []
    common = functools.reduce(np.intersect1d, (result.columns["image"] for each in complete for result in each))
    if not len(common):
        return []
    clean, contenders = clean_results(run), []
    for each in complete:
        held = [result.value.held[np.isin(result.columns["image"], common)] for result in each]
        worst, cell = int(np.argmin([values.mean() for values in held])), each[0].cell
        losses = _clean_losses(clean.get((cell.model, NO_DEFENCE)), clean.get((cell.model, cell.setting)))
        contenders.append(Contender(each[worst], held[worst], losses))

    def rank(contender: Contender) -> tuple[float, ...]:
        if not _is_affordable(run, contender):
            return 1, contender.cost or 0, 0
        return 0, -round(contender.held.mean(), 9), contender.result.cell.defence != NO_DEFENCE, contender.cost or 0

    best: dict[str, Contender] = {}
    for contender in sorted(contenders, key=rank):
        best.setdefault(contender.result.cell.defence, contender)
    return list(best.values())


def _is_affordable(run: Run, contender: Contender) -> bool:
    return contender.cost is None or contender.cost <= run.manifest["study"]["max_clean_cost"] + 1e-9


def _clean_losses(plain: CellResult | None, defended: CellResult | None) -> np.ndarray:
    if plain is None or defended is None:
        return np.zeros(0)
    common = np.intersect1d(plain.columns["image"], defended.columns["image"])
    before, after = (r.columns["clean_correct"][np.isin(r.columns["image"], common)] for r in (plain, defended))
    return (before - after) / plain.cell.work["draws"]


def _of_defences(run: Run, results: list[CellResult]) -> Finding:
    cell, limit = results[0].cell, _points(run.manifest["study"]["max_clean_cost"])
    subject, everyone = f"{cell.model} under {THREATS[cell.threat]}", best_of_each_defence(run, results)
    ranked = [contender for contender in everyone if _is_affordable(run, contender)]
    if not ranked:
        return Finding(subject, "There is no ranking yet.", "Too few cells have results to compare.")
    first, several = ranked[0], len({attack_title(result.cell) for result in results}) > 1
    against = f"{'its strongest attack here, ' * several}{_attack_text(first.result)}"
    kept, sentences = f"{share(first.held)} robust accuracy", []
    plain = next((c for c in ranked if c.result.cell.defence == NO_DEFENCE), None)
    if len(ranked) == 1:
        headline = f"{first.name[0].upper()}{first.name[1:]} keeps {first.held.mean():.1%} of the images."
        sentences.append(f"It has {kept} against {against}.")
    elif first is plain:
        headline = "No defence does better than none."
        sentences.append(f"Without one, the model keeps {kept} against {against}.")
        sentences.append(f"The best defence, {ranked[1].name}, keeps {ranked[1].held.mean():.1%}.")
    else:
        second, p = ranked[1], paired_p_value(first.held, ranked[1].held)
        if plain is not None and plain is not second and paired_p_value(first.held, plain.held) >= 0.05:
            headline = f"{first.name} leads, but is not clearly better than no defence."
        else:
            headline = f"{first.name} wins." if p < 0.05 else f"{first.name} leads, but not clearly."
        sentences.append(f"It keeps {kept} against {against}, {_cost_text(first.losses)}.")
        sentences.append(f"Next is {second.name}, with {second.held.mean():.1%}. {_test_text(p, len(first.held))}")
        if plain is not None and plain is not second:
            sentences.append(f"With no defence, {plain.held.mean():.1%} is left.")
    if ignores_randomness(first.result):
        sentences.append(_SINGLE_DRAWS)
    if dear := [contender.result.cell.defence for contender in everyone if not _is_affordable(run, contender)]:
        sentences.append(f"Not ranked, for costing over {limit} of clean accuracy: {', '.join(dear)}.")
    planned = [r for r in run.results if (r.cell.model, r.cell.threat) == (cell.model, cell.threat)]
    if not all(result.is_complete for result in planned):
        sentences.append("This is provisional, because some cells are unfinished or have failed.")
    return Finding(subject, headline, " ".join(sentences))


def _of_models(models: list[list[CellResult]]) -> Finding:
    """Undefended models and ensembles, each under the attack that hurts it most among those that all have met."""
    subject = f"{len(models)} models under {THREATS[models[0][0].cell.threat]}"
    shared = set.intersection(*({attack_title(result.cell) for result in results} for results in models))
    if not shared:
        return Finding(subject, "There is no ranking.", "No attack was run on all of them.")
    worst = [min((r for r in each if attack_title(r.cell) in shared), key=_robust_accuracy) for each in models]
    first, second, *_ = sorted(worst, key=_robust_accuracy, reverse=True)
    if not _robust_accuracy(first):
        broken_by = "; ".join(f"{result.cell.model} to {attack_title(result.cell)}" for result in worst)
        return Finding(subject, "No model keeps a single image.", f"All {first.nb_images:,} are lost: by {broken_by}.")
    p, tied = paired_p_value(first.value.held, second.value.held), _robust_accuracy(first) == _robust_accuracy(second)
    verdict = (
        "is the most robust." if p < 0.05 else f"ties with {second.cell.model}." if tied else "leads, but not clearly."
    )
    sentences = [
        f"It keeps {share(first.value.held)} robust accuracy against "
        f"{'its strongest attack here, ' * (len(shared) > 1)}{_attack_text(first)}.",
        f"Next is {second.cell.model}, with {_robust_accuracy(second):.1%}. {_test_text(p, first.nb_images)}",
        *[_SINGLE_DRAWS] * ignores_randomness(first),
    ]
    return Finding(subject, f"{first.cell.model} {verdict}", " ".join(sentences))


def _robust_accuracy(result: CellResult) -> float:
    return result.value.robust_accuracy


def _attack_text(result: CellResult) -> str:
    cell, budget = result.cell, result.cell.work["options"].get("max_queries")
    return f"{cell.attack} at {cell.radius}" + (f" with at most {budget:,} queries" if budget else "")


def _points(fraction: float) -> str:
    return f"{fraction * 100:.1f} points"


def _cost_text(losses: np.ndarray) -> str:
    if len(losses) < 2:
        return "at a cost in clean accuracy that is not yet measured"
    cost, reach = losses.mean(), stats.t.ppf(0.975, len(losses) - 1) * losses.std(ddof=1) / np.sqrt(len(losses))
    if not losses.any():
        return f"and loses none of the {len(losses):,} clean images"
    if cost <= 0:
        return f"at no measured cost in clean accuracy (a change of {abs(cost) * 100:+.1f} ± {_points(reach)})"
    return f"and costs {cost * 100:.1f} ± {_points(reach)} of clean accuracy"


def _test_text(p: float, nb_images: int) -> str:
    verdict = "tells them apart" if p < 0.05 else "cannot tell them apart"
    return f"A paired test on {nb_images:,} images {verdict} ({'p < 0.001' if p < 0.001 else f'p = {p:.2g}'})."


def _of_audit(result: CellResult) -> Finding:
    cell = result.cell
    left = {name: threat.worst_case.shares["robust_accuracy"] for name, threat in result.value.threat_models.items()}
    weakest = min(left, key=lambda name: left[name].value)
    return Finding(
        f"Audit of {cell.model}, defence {cell.setting}",
        f"An informed attacker with {_AUDITED[weakest]} leaves {left[weakest].value:.1%}.",
        f"Robust accuracy at {cell.radius}, taking the best attack for each image, is "
        + "; ".join(f"{value} with {_AUDITED[name]}" for name, value in left.items())
        + ".",
    )


def _of_transfer(run: Run, result: CellResult) -> Finding:
    transfer, subject = result.value, f"Transfer at {result.cell.radius}"
    matrix = np.where(np.eye(len(transfer.names), dtype=bool), np.nan, transfer.matrix)
    if np.isnan(matrix).all():
        return Finding(subject, "There is nothing to compare.", "No two models get the same image right.")
    most, least = (
        [transfer.names[i] for i in np.unravel_index(pick(matrix), matrix.shape)]
        for pick in (np.nanargmax, np.nanargmin)
    )
    detail = f"They succeed on {transfer.cell(*least)[0]} there, and at most on {transfer.cell(*most)[0]}, from "
    detail += f"{most[0]} to {most[1]}.{_recommended_pair(run, transfer)}"
    return Finding(subject, f"Examples carry least from {least[0]} to {least[1]}.", detail)


def _recommended_pair(run: Run, transfer: Transfer) -> str:
    """Among the pairs whose clean accuracy is within the study's `max_clean_cost` of the best pair's."""
    clean = {model: result for (model, setting), result in clean_results(run).items() if setting == NO_DEFENCE}
    if len(transfer.names) < 3 or not set(transfer.names) <= set(clean) or np.isnan(transfer.matrix).any():
        return ""
    accuracy = {name: clean[name].value.value for name in transfer.names}
    limit = run.manifest["study"]["max_clean_cost"]
    floor = max(0.0, float(np.mean(sorted(accuracy.values())[-2:])) - limit - 1e-9)
    pair = transfer.recommend_ensemble(2, floor, accuracy)
    return (
        f" Of the pairs within {_points(limit)} of the most accurate, {' + '.join(pair.members)} shares the fewest "
        f"examples: {pair.transfer:.1%}, at {pair.clean_accuracy:.1%} clean accuracy under random selection."
    )


def _of_ensemble_attacks(result: CellResult) -> Finding:
    fooled = {named_members(n, result.cell): o.all_members for n, o in result.value.items() if n != NO_ATTACK}
    first, second = sorted(fooled, key=lambda name: -fooled[name].mean())[:2]
    p = paired_p_value(fooled[first], fooled[second])
    return Finding(
        f"Attacks on the ensemble {result.cell.model}",
        f"{first} is the strongest." if p < 0.05 else f"{first} leads, but not clearly.",
        f"It fools all members at once on {share(fooled[first])} of the images, at {result.cell.radius}. Next is "
        f"{second}, with {fooled[second].mean():.1%}. {_test_text(p, result.nb_images)}",
    )
