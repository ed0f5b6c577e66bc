"""What a run found, in plain words."""

import warnings
from dataclasses import dataclass

import numpy as np
from scipy import stats

from art_vit.evaluation import EvaluationWarning, paired_p_value
from art_vit.evaluation.cautions import of_classes
from art_vit.evaluation.intervals import share
from art_vit.evaluation.transfer import Transfer
from art_vit.plurals import counted
from art_vit.reports.ranking import (
    Contender,
    best_of_each_defence,
    has_void,
    held_of_all_images,
    is_affordable,
)
from art_vit.reports.study_tables import (
    THREATS,
    attack_title,
    comparisons,
    grouped,
    has_defences,
    with_setting,
)
from art_vit.studies import Run
from art_vit.studies.figures import clean_results, figure_of_clean_images, is_useless
from art_vit.studies.protocols.attack_work import is_unaware, needs_only_labels, query_budget
from art_vit.studies.protocols.ensemble_attacks import NO_ATTACK, named_members
from art_vit.studies.records import NO_DEFENCE
from art_vit.studies.results import CellResult
from art_vit.threats import THREAT_MODELS

_UNAWARE = " The figures may be far too high, because no attack in this ranking allows for a random model."
_ADD_AWARE_ATTACKS = 'To run attacks that allow for randomness, add "audit" to the attacks of the study.'
_ALL_VOID = "The figures are void: a check found that they say nothing about robustness."


@dataclass
class Finding:
    subject: str
    headline: str
    detail: str


def scope(run: Run) -> str:
    """What the figures are shares of."""
    study = run.manifest["study"]
    sets = run.manifest["image_sets"]
    kind = "saved" if any(result.cell.saved for result in run.results) else "undefended"
    which = f"the {kind} model gets" if len(study["models"]) == 1 else f"all the {kind} models get"
    correct = study["data"]["select"] == "correct"
    chosen = f" that {which} right" if correct else ", chosen without regard to the answers"
    text = (
        f"The attacks ran on {counted(len(sets['attacked']['indices']), 'image')}{chosen}. Robust accuracy is the "
        "share of these attacked images on which the attack fails. Clean accuracy is the accuracy with no attack. "
        f"Unless other images are named, it is measured on {counted(len(sets['clean']['indices']), 'image')} chosen "
        "without regard to the answers."
    )
    if labeller := run.manifest["labelled_by"]:
        text += f" The images are model-labelled, so an answer counts as right if the {kind} {labeller} gives it too."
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
    cell = results[0].cell
    limit = _points(run.manifest["study"]["max_clean_cost"])
    subject = f"{cell.model} under {attacks}"
    everyone = best_of_each_defence(run, results)
    ranked = [contender for contender in everyone if is_affordable(run, contender)]
    if is_useless(run, cell.model):
        detail = "Its robustness therefore means nothing. Check its weights, the labels and the normalisation."
        return Finding(subject, "The model always gives the same answer, or is no better than chance.", detail)
    if not ranked and has_void(results):
        return Finding(subject, _ALL_VOID, next(r.value.void[0] for r in results if r.value.void))
    if not ranked:
        return Finding(subject, "There is no ranking yet.", "Too few of the attacks have results to compare.")
    headline, sentences = _verdict(ranked, several_attacks=len({attack_title(r.cell) for r in results}) > 1)
    settings = grouped(results, lambda result: result.cell.setting)
    headline += _price_of_the_lead(run, ranked[0].result, [])
    sentences += _audited(run, ranked[0])
    # Where the unaware attacks leave nothing, no attacker can do better.
    if any(all(map(is_unaware, settings[each.result.cell.setting])) and each.held.any() for each in ranked):
        headline += _UNAWARE
        sentences.append(_ADD_AWARE_ATTACKS)
    if void := [setting for setting, each in settings.items() if has_void(each)]:
        sentences.append(f"The ranking leaves out the settings that have a void figure: {', '.join(void)}.")
    if dear := [contender.result.cell.defence for contender in everyone if not is_affordable(run, contender)]:
        sentences.append(
            f"The ranking leaves out the defences that cost over {limit} of clean accuracy: {', '.join(dear)}."
        )
    planned = [r for r in run.attacks if (r.cell.model, r.cell.threat) == (cell.model, cell.threat)]
    if not all(result.is_complete for result in planned):
        sentences.append("This finding is provisional, because some attacks are unfinished or have failed.")
    return Finding(subject, headline, " ".join(sentences) + _outdated(results))


def _verdict(ranked: list[Contender], several_attacks: bool) -> tuple[str, list[str]]:
    first = ranked[0]
    plain = next((each for each in ranked if each.result.cell.defence == NO_DEFENCE), None)
    name = first.name[0].upper() + first.name[1:] if first is plain else first.name
    kept = _kept(name, first.held, first.result, several_attacks)
    if len(ranked) == 1:
        return f"{name} keeps {first.held.mean():.1%} of the attacked images.", [kept]
    second = ranked[1]
    p = paired_p_value(first.held, ranked[1].held)
    runner_up = _also_kept(second.held, second.result)
    if first is plain:
        return f"No defence does better than {first.name}.", [kept, f"The best defence, {second.name}, {runner_up}."]
    headline = f"{name} is the most robust defence." if p < 0.05 else _narrow_lead(name, second.name)
    sentences = [
        kept,
        _cost_text(first.losses),
        f"Next is {second.name}, which {runner_up}. {_test_text(p, len(first.held))}",
    ]
    if plain is not None and plain is not second:
        sentences.append(f"For comparison, {plain.name} {_also_kept(plain.held, plain.result)}.")
        if paired_p_value(first.held, plain.held) >= 0.05:
            headline = _narrow_lead(name, plain.name)
    return headline, sentences


def _narrow_lead(leader: str, other: str) -> str:
    return f"{leader} does best, but its lead over {other} may be chance."


def _kept(name: str, held: np.ndarray, result: CellResult, several_attacks: bool) -> str:
    # In a partial run, `held` covers only the images that every setting has done.
    base = "the same images" if len(held) == result.nb_images else f"the {result.nb_images:,} that it has done so far"
    return (
        f"{name} has a robust accuracy of {share(held)} on {counted(len(held), 'attacked image')}, against "
        f"{_attack_text(result)}.{' No other attack here hurts it more.' if several_attacks else ''} "
        f"With no attack, it gets {result.value.clean_accuracy:.1%} of {base} right."
    )


def _also_kept(held: np.ndarray, result: CellResult) -> str:
    """Each names its own attack and radius, since the worst one may differ from the leader's."""
    return f"keeps {held.mean():.1%} of the attacked images against {result.cell.attack} at {result.cell.radius}"


def _audited(run: Run, contender: Contender) -> list[str]:
    cell = contender.result.cell
    audits = run.select("audit", model=cell.model, defence=cell.defence, strength=cell.strength, radius=cell.radius)
    return [f"The study also audits {contender.name} at {cell.radius}. {_of_audit(audit).headline}" for audit in audits]


def _outdated(results: list[CellResult]) -> str:
    is_outdated = any(result.is_outdated for result in results)
    return " This finding rests on outdated figures, so run the study again." if is_outdated else ""


def _of_models(run: Run, models: list[list[CellResult]], attacks: str) -> Finding:
    """Undefended models and ensembles, each under the attack that hurts it most among those that all have met."""
    subject = f"{len(models)} models under {attacks}"
    shared = set.intersection(*({attack_title(result.cell) for result in results} for results in models))
    if not shared:
        return Finding(subject, "There is no ranking.", "No attack was run on all of these models.")
    met = {each[0].cell.model: [result for result in each if attack_title(result.cell) in shared] for each in models}
    reasons = {model: "its figure is void" for model, results in met.items() if has_void(results)}
    reasons |= {
        model: "it always gives one answer, or is no better than chance" for model in met if is_useless(run, model)
    }
    left_out = "".join(f" {model} is not ranked, since {reason}." for model, reason in reasons.items())
    worst = [min(results, key=_robust_accuracy) for model, results in met.items() if model not in reasons]
    if len(worst) < 2:
        alone = [_kept(r.cell.model, r.value.held, r, len(shared) > 1) for r in worst]
        return Finding(subject, "There is no ranking.", f"{''.join(alone)}{left_out}".strip())
    held = {result.cell.model: held_of_all_images(run, result) for result in worst}
    first, second, *_ = sorted(worst, key=lambda result: -held[result.cell.model].mean())
    leader = first.cell.model
    runner_up = second.cell.model
    ahead = held[leader]
    behind = held[runner_up]
    if not any(map(_robust_accuracy, worst)):
        lost = [f"{r.cell.model} loses every attacked image to {r.cell.attack} at {r.cell.radius}." for r in worst]
        return Finding(subject, "No model keeps any robust accuracy.", " ".join(lost) + left_out)
    # Scaling alone would make any two models differ on every image that both hold.
    p = paired_p_value(first.value.held, second.value.held) if _robust_accuracy(first) > _robust_accuracy(second) else 1
    unclear = f"{leader} ties with {runner_up}." if ahead.mean() == behind.mean() else _narrow_lead(leader, runner_up)
    headline = f"{leader} is the most robust." if p < 0.05 else unclear
    sentences = [
        _kept(leader, first.value.held, first, len(shared) > 1),
        f"Next is {runner_up}, which {_also_kept(second.value.held, second)}. {_test_text(p, first.nb_images)}",
    ]
    if ahead.mean() != _robust_accuracy(first) or behind.mean() != _robust_accuracy(second):
        sentences.append(
            "The ranking also counts the images that a model gets wrong with no attack. Of all images, "
            f"{leader} keeps about {ahead.mean():.1%} and {runner_up} about {behind.mean():.1%}."
        )
    headline += _price_of_the_lead(run, first, worst)
    if all(map(is_unaware, met[leader])):
        headline += (
            f" The figure of {leader} may be far too high, because no attack in this ranking allows for a random model."
        )
        sentences.append(_ADD_AWARE_ATTACKS)
    return Finding(subject, headline, " ".join(sentences) + left_out + _outdated(worst))


def _price_of_the_lead(run: Run, leader: CellResult, others: list[CellResult]) -> str:
    """What the most robust model has given up with no attack: whole classes, or much of the others' accuracy."""
    clean = clean_results(run)
    own, *rest = (clean.get((result.cell.model, result.cell.setting)) for result in [leader, *others])
    if own is None:
        return ""
    text = ""
    best = max(filter(None, rest), key=lambda result: result.value.value, default=own)
    if best.value.value - own.value.value > run.manifest["study"]["max_clean_cost"]:
        text = f" But its clean accuracy is {own.value.value:.1%}, where {best.cell.model} has {best.value.value:.1%}."
    figure = figure_of_clean_images(run, own) if "label" in own.columns else None
    if figure is not None and of_classes(figure):
        text += f" It never gets some classes right, such as {figure.by_class[0].name}."
    return text


def _robust_accuracy(result: CellResult) -> float:
    return result.value.robust_accuracy


def _attack_text(result: CellResult) -> str:
    cell = result.cell
    budget = query_budget(result.cell)
    return f"{cell.attack} at {cell.radius}" + (f" with at most {counted(budget, 'query')} an image" if budget else "")


def _points(fraction: float) -> str:
    return f"{fraction * 100:.1f} points"


def _cost_text(losses: np.ndarray) -> str:
    if len(losses) < 2:
        return "Its cost in clean accuracy has not been measured yet."
    cost = losses.mean()
    reach = stats.t.ppf(0.975, len(losses) - 1) * losses.std(ddof=1) / np.sqrt(len(losses))
    start = f"On the {len(losses):,} images that measure clean accuracy, the defence costs"
    if not losses.any():
        return f"{start} nothing."
    if cost <= 0:
        return (
            f"{start} nothing that can be measured: the accuracy changes by {abs(cost) * 100:+.1f} ± {_points(reach)}."
        )
    return f"{start} {cost * 100:.1f} ± {_points(reach)}."


def _test_text(p: float, nb_images: int) -> str:
    verdict = "differ by more than chance" if p < 0.05 else "are too close to tell apart"
    shown = "p < 0.001" if p < 0.001 else f"p = {p:.2g}"
    return f"The two {verdict} (paired test on {counted(nb_images, 'image')}, {shown})."


def _of_audit(result: CellResult) -> Finding:
    cell = result.cell
    left = {name: threat.worst_case.shares["robust_accuracy"] for name, threat in result.value.threat_models.items()}
    sound = {name: figure for name, figure in left.items() if not figure.is_void}
    weakest = min(sound, key=lambda name: sound[name].value, default=None)
    clean = next(iter(result.value.threat_models.values())).worst_case.clean_accuracy
    headline = _ALL_VOID
    if weakest:
        headline = (
            f"The audit's lowest robust accuracy is {left[weakest].value:.1%}, against an attacker who "
            f"{THREAT_MODELS[weakest].who}."
        )
    sentences = [
        f"The audit ran on {counted(result.nb_images, 'attacked image')} at {cell.radius}, and counts each attacker's "
        "best attack on each image.",
        *(
            f"Against an attacker who {THREAT_MODELS[name].who}, robust accuracy is {value}."
            for name, value in left.items()
        ),
        f"With no attack, the model gets {clean:.1%} of the same images right.",
    ]
    return Finding(
        f"Audit of {with_setting(cell.model, cell.shown_setting)}", headline, " ".join(sentences) + _outdated([result])
    )


def _of_transfer(run: Run, result: CellResult) -> Finding:
    transfer = result.value
    subject = f"Transfer at {result.cell.radius}"
    matrix = np.where(np.eye(len(transfer.names), dtype=bool), np.nan, transfer.matrix)
    if np.isnan(matrix).all():
        return Finding(
            subject, "There is nothing to compare.", "The figures are void, or no two models get the same image right."
        )
    most, least = (
        [transfer.names[i] for i in np.unravel_index(pick(matrix), matrix.shape)]
        for pick in (np.nanargmax, np.nanargmin)
    )
    detail = (
        f"Examples that were made on {least[0]} fool {least[1]} on {transfer.cell(*least)[0]} of the images that both "
        f"get right. Examples transfer most from {most[0]} to {most[1]}, on {transfer.cell(*most)[0]} of the images "
        f"that those two get right.{_recommended_pair(run, transfer)}{_outdated([result])}"
    )
    return Finding(subject, f"Adversarial examples transfer least from {least[0]} to {least[1]}.", detail)


def _recommended_pair(run: Run, transfer: Transfer) -> str:
    """Among the pairs whose clean accuracy is within the study's `max_clean_cost` of the best pair's."""
    clean = {model: result for (model, setting), result in clean_results(run).items() if setting == NO_DEFENCE}
    if len(transfer.names) < 3 or not set(transfer.names) <= set(clean) or np.isnan(transfer.matrix).any():
        return ""
    accuracy = {name: clean[name].value.value for name in transfer.names}
    limit = run.manifest["study"]["max_clean_cost"]
    floor = max(0.0, float(np.mean(sorted(accuracy.values())[-2:])) - limit - 1e-9)
    with warnings.catch_warnings(action="ignore", category=EvaluationWarning):
        pair = transfer.recommend_ensemble(2, floor, accuracy)
    return (
        f" The best pair for an ensemble is {' + '.join(pair.members)}: examples transfer between them on "
        f"{pair.transfer:.1%} of the images that both get right, averaged over the two directions. If a member is "
        f"drawn at random for each answer, the pair has {pair.clean_accuracy:.1%} clean accuracy. Only pairs within "
        f"{_points(limit)} of the most accurate pair were considered."
    ) + "".join(f" {text}" for text in transfer.cautions)


def _of_ensemble_attacks(result: CellResult) -> Finding:
    fooled = {
        named_members(n, result.cell): o.all_members for n, o in result.value.items() if n != NO_ATTACK and not o.void
    }
    if len(fooled) < 2:
        return Finding(f"Attacks on the ensemble {result.cell.model}", _ALL_VOID, "The warnings say why.")
    first, second = sorted(fooled, key=lambda name: -fooled[name].mean())[:2]
    p = paired_p_value(fooled[first], fooled[second])
    return Finding(
        f"Attacks on the ensemble {result.cell.model}",
        f"{first} is the strongest attack." if p < 0.05 else _narrow_lead(first, second),
        f"At {result.cell.radius}, {first} fools all members at once on {share(fooled[first])} of the attacked images. "
        f"Next is {second}, which does so on {fooled[second].mean():.1%}. {_test_text(p, result.nb_images)}"
        f"{_outdated([result])}",
    )
