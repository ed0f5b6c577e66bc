"""What a run found, in plain words."""

import warnings
from dataclasses import dataclass

import numpy as np
from scipy import stats

from art_vit.evaluation import paired_p_value
from art_vit.evaluation.intervals import share
from art_vit.evaluation.transfer import Transfer
from art_vit.reports.ranking import (
    Contender,
    best_of_each_defence,
    has_void,
    held_of_all_images,
    is_affordable,
    is_useless,
)
from art_vit.reports.study_tables import (
    THREATS,
    attack_title,
    clean_results,
    comparisons,
    grouped,
    has_defences,
)
from art_vit.studies import Run
from art_vit.studies.protocols.attack import is_unaware, needs_only_labels, query_budget
from art_vit.studies.protocols.ensemble_attacks import NO_ATTACK, named_members
from art_vit.studies.records import NO_DEFENCE
from art_vit.studies.results import CellResult

_ADD_AWARE_ATTACKS = 'Add "audit" to the attacks, which runs those that allow for it.'
_AUDITED = {
    "labels": "labels alone",
    "queries": "queries alone",
    "surrogate": "another model",
    "public_weights": "the public weights",
    "white_box": "white-box access",
}


@dataclass
class Finding:
    subject: str
    headline: str
    detail: str


def scope(run: Run) -> str:
    """What the figures are shares of."""
    study, sets = run.manifest["study"], run.manifest["image_sets"]
    kind = "saved" if any(result.cell.saved for result in run.results) else "undefended"
    which = f"the {kind} model gets" if len(study["models"]) == 1 else f"all the {kind} models get"
    chosen = f" that {which} right" if study["data"]["select"] == "correct" else ", right or wrong at first"
    text = (
        f"Attacks ran on {len(sets['attacked']['indices']):,} images{chosen}, and robust accuracy is a share of those. "
        f"Clean accuracy is measured on {len(sets['clean']['indices']):,} images chosen without regard to the answers."
    )
    if labeller := run.manifest["labelled_by"]:
        text += f" The images are model-labelled, so accuracy means agreeing with the {kind} {labeller}."
    return text


def findings(run: Run) -> list[Finding]:
    found = []
    for group in comparisons(run):
        found += _of_group(run, group, THREATS[group[0].cell.threat])
        # An attacker who sees scores sees labels too, so label attacks count in both rankings.
        by_labels = {attack_title(r.cell) for r in group if r.facts and needs_only_labels(r)}
        if by_labels and by_labels != {attack_title(result.cell) for result in group}:
            own = [result for result in group if attack_title(result.cell) in by_labels]
            found += _of_group(run, own, "attacks that see only labels")
    found += map(_of_audit, run.select("audit"))
    found += [_of_transfer(run, result) for result in run.select("transfer") if len(result.value.names) > 1]
    return found + [_of_ensemble_attacks(result) for result in run.select("ensemble_attacks")]


def _of_group(run: Run, group: list[CellResult], attacks: str) -> list[Finding]:
    models = list(grouped([result for result in group if result.facts], lambda r: r.cell.model).values())
    # Where some are unfinished, the models would not be compared on the same images and attacks.
    if len(models) > 1 and not has_defences(group) and all(result.is_complete for result in group):
        return [_of_models(run, models, attacks)]
    return [_of_defences(run, results, attacks) for results in models]


def _of_defences(run: Run, results: list[CellResult], attacks: str) -> Finding:
    cell, limit = results[0].cell, _points(run.manifest["study"]["max_clean_cost"])
    subject, everyone = f"{cell.model} under {attacks}", best_of_each_defence(run, results)
    ranked = [contender for contender in everyone if is_affordable(run, contender)]
    if is_useless(run, cell.model):
        return Finding(subject, "The model is constant, or no better than chance.", "Its robustness means nothing.")
    if not ranked and has_void(results):
        return Finding(subject, "The figures are void.", next(r.value.void[0] for r in results if r.value.void))
    if not ranked:
        return Finding(subject, "There is no ranking yet.", "Too few cells have results to compare.")
    headline, sentences = _verdict(ranked, several_attacks=len({attack_title(r.cell) for r in results}) > 1)
    settings = grouped(results, lambda result: result.cell.setting)
    # Where the unaware attacks leave nothing, no attacker can do better.
    if any(all(map(is_unaware, settings[each.result.cell.setting])) and each.held.any() for each in ranked):
        headline += " But no attack here allows for a random model, and one that does may leave far less."
        sentences.append(_ADD_AWARE_ATTACKS)
    sentences += _audited(run, ranked[0].result)
    if void := [setting for setting, each in settings.items() if has_void(each)]:
        sentences.append(f"Not ranked, for a void figure: {', '.join(void)}.")
    if dear := [contender.result.cell.defence for contender in everyone if not is_affordable(run, contender)]:
        sentences.append(f"Not ranked, for costing over {limit} of clean accuracy: {', '.join(dear)}.")
    planned = [r for r in run.results if (r.cell.model, r.cell.threat) == (cell.model, cell.threat)]
    if not all(result.is_complete for result in planned):
        sentences.append("This is provisional, because some cells are unfinished or have failed.")
    return Finding(subject, headline, " ".join(sentences) + _outdated(results))


def _verdict(ranked: list[Contender], several_attacks: bool) -> tuple[str, list[str]]:
    first, plain = ranked[0], next((each for each in ranked if each.result.cell.defence == NO_DEFENCE), None)
    kept = _kept(first.held, first.result, several_attacks)
    if len(ranked) == 1:
        headline = f"{first.name[0].upper() + first.name[1:] if first is plain else first.name} keeps"
        return f"{headline} {first.held.mean():.1%} of the images.", [f"It has {kept}."]
    second, p = ranked[1], paired_p_value(first.held, ranked[1].held)
    if first is plain:
        best = f"The best defence, {second.name}, keeps {second.held.mean():.1%}."
        if first.result.cell.saved:
            return f"No defence does better than {first.name}.", [f"As saved, it keeps {kept}.", best]
        return "No defence does better than none.", [f"Without one, the model keeps {kept}.", best]
    headline = f"{first.name} wins." if p < 0.05 else f"{first.name} leads, but not clearly."
    sentences = [
        f"It keeps {kept}, {_cost_text(first.losses)}.",
        f"Next is {second.name}, with {second.held.mean():.1%}. {_test_text(p, len(first.held))}",
    ]
    if plain is not None and plain is not second:
        baseline = plain.name if plain.result.cell.saved else "no defence"
        sentences.append(f"With {baseline}, {plain.held.mean():.1%} is left.")
        if paired_p_value(first.held, plain.held) >= 0.05:
            headline = f"{first.name} leads, but is not clearly better than {baseline}."
    return headline, sentences


def _kept(held: np.ndarray, result: CellResult, several_attacks: bool) -> str:
    return (
        f"{share(held)} robust accuracy, of images on which its clean accuracy is {result.value.clean_accuracy:.1%}, "
        f"against {'its strongest attack here, ' * several_attacks}{_attack_text(result)}"
    )


def _audited(run: Run, result: CellResult) -> list[str]:
    cell = result.cell
    audits = run.select("audit", model=cell.model, defence=cell.defence, strength=cell.strength, radius=cell.radius)
    return [f"It was also audited: {_of_audit(audit).headline}" for audit in audits]


def _outdated(results: list[CellResult]) -> str:
    return " This rests on outdated figures." if any(result.is_outdated for result in results) else ""


def _of_models(run: Run, models: list[list[CellResult]], attacks: str) -> Finding:
    """Undefended models and ensembles, each under the attack that hurts it most among those that all have met."""
    subject = f"{len(models)} models under {attacks}"
    shared = set.intersection(*({attack_title(result.cell) for result in results} for results in models))
    if not shared:
        return Finding(subject, "There is no ranking.", "No attack was run on all of them.")
    met = {each[0].cell.model: [result for result in each if attack_title(result.cell) in shared] for each in models}
    reasons = {model: "its figure is void" for model, results in met.items() if has_void(results)}
    reasons |= {model: "it is constant, or no better than chance" for model in met if is_useless(run, model)}
    left_out = "".join(f" {model} is not ranked, since {reason}." for model, reason in reasons.items())
    worst = [min(results, key=_robust_accuracy) for model, results in met.items() if model not in reasons]
    if len(worst) < 2:
        alone = [f"{r.cell.model} keeps {_kept(r.value.held, r, len(shared) > 1)}." for r in worst]
        return Finding(subject, "There is no ranking.", f"{''.join(alone)}{left_out}".strip())
    held = {result.cell.model: held_of_all_images(run, result) for result in worst}
    first, second, *_ = sorted(worst, key=lambda result: -held[result.cell.model].mean())
    ahead, behind = held[first.cell.model], held[second.cell.model]
    if not any(map(_robust_accuracy, worst)):
        broken_by = "; ".join(f"{result.cell.model} to {attack_title(result.cell)}" for result in worst)
        detail = f"All {first.nb_images:,} are lost: by {broken_by}.{left_out}"
        return Finding(subject, "No model keeps a single image.", detail)
    # Scaling alone would make any two models differ on every image that both hold.
    p = paired_p_value(first.value.held, second.value.held) if _robust_accuracy(first) > _robust_accuracy(second) else 1
    lead = f"ties with {second.cell.model}." if ahead.mean() == behind.mean() else "leads, but not clearly."
    headline = f"{first.cell.model} {'is the most robust.' if p < 0.05 else lead}"
    sentences = [
        f"It keeps {_kept(first.value.held, first, len(shared) > 1)}.",
        f"Next is {second.cell.model}, with {_robust_accuracy(second):.1%}. {_test_text(p, first.nb_images)}",
    ]
    if ahead.mean() != _robust_accuracy(first) or behind.mean() != _robust_accuracy(second):
        sentences.append(f"Of all images, which decides the order, that is {ahead.mean():.1%} and {behind.mean():.1%}.")
    if all(map(is_unaware, met[first.cell.model])):
        headline += " But it is random, and no attack here allows for that."
        sentences.append(_ADD_AWARE_ATTACKS)
    return Finding(subject, headline, " ".join(sentences) + left_out + _outdated(worst))


def _robust_accuracy(result: CellResult) -> float:
    return result.value.robust_accuracy


def _attack_text(result: CellResult) -> str:
    cell, budget = result.cell, query_budget(result.cell)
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
    sound = {name: figure for name, figure in left.items() if not figure.is_void}
    weakest = min(sound, key=lambda name: sound[name].value, default=None)
    clean = next(iter(result.value.threat_models.values())).worst_case.clean_accuracy
    return Finding(
        f"Audit of {cell.model}, defence {cell.setting}",
        f"An informed attacker with {_AUDITED[weakest]} leaves {left[weakest].value:.1%}."
        if weakest
        else "The figures are void.",
        f"Robust accuracy at {cell.radius}, taking the best attack for each image, is "
        + "; ".join(f"{value} with {_AUDITED[name]}" for name, value in left.items())
        + f". Clean accuracy on the same images is {clean:.1%}.{_outdated([result])}",
    )


def _of_transfer(run: Run, result: CellResult) -> Finding:
    transfer, subject = result.value, f"Transfer at {result.cell.radius}"
    matrix = np.where(np.eye(len(transfer.names), dtype=bool), np.nan, transfer.matrix)
    if np.isnan(matrix).all():
        return Finding(
            subject, "There is nothing to compare.", "The transfer is void, or no two models get the same image right."
        )
    most, least = (
        [transfer.names[i] for i in np.unravel_index(pick(matrix), matrix.shape)]
        for pick in (np.nanargmax, np.nanargmin)
    )
    detail = f"They succeed on {transfer.cell(*least)[0]} there, and at most on {transfer.cell(*most)[0]}, from "
    detail += f"{most[0]} to {most[1]}.{_recommended_pair(run, transfer)}{_outdated([result])}"
    return Finding(subject, f"Examples carry least from {least[0]} to {least[1]}.", detail)


def _recommended_pair(run: Run, transfer: Transfer) -> str:
    """Among the pairs whose clean accuracy is within the study's `max_clean_cost` of the best pair's."""
    clean = {model: result for (model, setting), result in clean_results(run).items() if setting == NO_DEFENCE}
    if len(transfer.names) < 3 or not set(transfer.names) <= set(clean) or np.isnan(transfer.matrix).any():
        return ""
    accuracy = {name: clean[name].value.value for name in transfer.names}
    limit = run.manifest["study"]["max_clean_cost"]
    floor = max(0.0, float(np.mean(sorted(accuracy.values())[-2:])) - limit - 1e-9)
    with warnings.catch_warnings(record=True, action="always") as caught:
        pair = transfer.recommend_ensemble(2, floor, accuracy)
    return (
        f" Of the pairs within {_points(limit)} of the most accurate, {' + '.join(pair.members)} shares the fewest "
        f"examples: {pair.transfer:.1%}, at {pair.clean_accuracy:.1%} clean accuracy under random selection."
    ) + "".join(f" {warning.message}" for warning in caught)


def _of_ensemble_attacks(result: CellResult) -> Finding:
    fooled = {
        named_members(n, result.cell): o.all_members for n, o in result.value.items() if n != NO_ATTACK and not o.void
    }
    if len(fooled) < 2:
        return Finding(f"Attacks on the ensemble {result.cell.model}", "The figures are void.", "See the warnings.")
    first, second = sorted(fooled, key=lambda name: -fooled[name].mean())[:2]
    p = paired_p_value(fooled[first], fooled[second])
    return Finding(
        f"Attacks on the ensemble {result.cell.model}",
        f"{first} is the strongest." if p < 0.05 else f"{first} leads, but not clearly.",
        f"It fools all members at once on {share(fooled[first])} of the images, at {result.cell.radius}. Next is "
        f"{second}, with {fooled[second].mean():.1%}. {_test_text(p, result.nb_images)}{_outdated([result])}",
    )
