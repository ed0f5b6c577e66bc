"""What a run found, in plain words."""

import warnings
from dataclasses import dataclass

import numpy as np

from art_vit.evaluation import EvaluationWarning
from art_vit.evaluation.cautions import of_classes
from art_vit.evaluation.intervals import PValue, against_leader, margin_of_error, share
from art_vit.evaluation.transfer import Transfer
from art_vit.plurals import counted
from art_vit.reports.study_tables import THREATS, ensemble_ranking, measure, with_setting
from art_vit.reports.tables import Entry
from art_vit.studies import Run
from art_vit.studies.figures import clean_results, figure_of_clean_images, is_useless
from art_vit.studies.protocols.attack_work import is_unaware, needs_only_labels, query_budget
from art_vit.studies.protocols.ensemble_attacks import named_members
from art_vit.studies.ranking import (
    Contender,
    attack_title,
    best_of_each_defence,
    comparisons,
    contests,
    is_affordable,
    ranked,
    share_of_all_images,
    why_void,
)
from art_vit.studies.records import NO_DEFENCE
from art_vit.studies.results import CellResult, grouped
from art_vit.threats import THREAT_MODELS

_SIGNIFICANT = 0.05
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
        f"The attacks ran on {counted(len(sets['attacked']['indices']), 'image')}{chosen}. The share of "
        f"these on which an attack fails is the {measure(run)}. Clean accuracy is the accuracy with no attack. "
        f"Unless other images are named, it is measured on {counted(len(sets['clean']['indices']), 'image')} chosen "
        "without regard to the answers."
    )
    if len(run.seeds) > 1:
        text += f" The figures are means over {len(run.seeds)} seeds, which repeat the draws on the same images."
    if labeller := run.manifest["labelled_by"]:
        text += f" The images are model-labelled, so an answer counts as right if the {kind} {labeller} gives it too."
    return text


def findings(run: Run) -> list[Finding]:
    run = run.mean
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
    return [
        (_of_models if len({result.cell.model for result in contest}) > 1 else _of_defences)(run, contest, attacks)
        for contest in contests(group)
    ]


def _of_defences(run: Run, results: list[CellResult], attacks: str) -> Finding:
    cell = results[0].cell
    limit = _points(run.manifest["study"]["max_clean_cost"])
    subject = f"{cell.model} under {attacks}"
    contenders = ranked(run, results)
    everyone = best_of_each_defence(contenders)
    best = [contender for contender in everyone if is_affordable(run, contender)]
    if is_useless(run, cell.model):
        detail = "Its robustness therefore means nothing. Check its weights, the labels and the normalisation."
        return Finding(subject, "The model always gives the same answer, or is no better than chance.", detail)
    if not best and (reasons := why_void(run, results)):
        return Finding(subject, _ALL_VOID, reasons[0])
    if not best:
        return Finding(subject, "There is no ranking yet.", "Too few of the attacks have results to compare.")
    headline, sentences = _verdict(best, contenders)
    settings = grouped(results, lambda result: result.cell.setting)
    headline += _price_of_the_lead(run, best[0].result, [])
    sentences += _audited(run, best[0])
    # Where the unaware attacks leave nothing, no attacker can do better.
    if any(all(map(is_unaware, settings[each.result.cell.setting])) and each.held.any() for each in best):
        headline += _UNAWARE
        sentences.append(_ADD_AWARE_ATTACKS)
    if void := [setting for setting, each in settings.items() if why_void(run, each)]:
        sentences.append(f"The ranking leaves out the settings that have a void figure: {', '.join(void)}.")
    if dear := [contender.result.cell.defence for contender in everyone if not is_affordable(run, contender)]:
        sentences.append(
            f"The ranking leaves out the defences that cost over {limit} of clean accuracy: {', '.join(dear)}."
        )
    planned = [r for r in run.attacks if (r.cell.model, r.cell.threat) == (cell.model, cell.threat)]
    if not all(result.is_complete for result in planned):
        sentences.append("This finding is provisional, because some attacks are unfinished or have failed.")
    return Finding(subject, headline, " ".join(sentences) + _outdated(results))


def _verdict(best: list[Contender], contenders: list[Contender]) -> tuple[str, list[str]]:
    """`best` has one affordable setting of each defence. The tests are corrected for all the `contenders`."""
    first = best[0]
    plain = next((each for each in best if each.result.cell.defence == NO_DEFENCE), None)
    name = first.name[0].upper() + first.name[1:] if first is plain else first.name
    kept = _kept(name, first)
    if len(best) == 1:
        return f"{name} keeps {first.held.mean():.1%} of the attacked images.", [kept]
    second = best[1]
    if first is plain:
        runner_up = f"The best defence, {second.name}, {_also_kept(second)}."
        return f"No defence does better than {first.name}.", [kept, runner_up]
    tests = dict(zip(contenders[1:], against_leader(first.held, [each.held for each in contenders[1:]]), strict=True))
    sentences = [
        kept,
        _cost_text(first.losses),
        f"Next is {second.name}, which {_also_kept(second)}. {_test_text(tests[second], len(first.held))}",
    ]
    if plain is not None and plain is not second:
        sentences.append(f"For comparison, {plain.name} {_also_kept(plain)}.")
    close = next((each for each in (plain, second) if each and tests[each].value >= _SIGNIFICANT), None)
    return _narrow_lead(name, close.name) if close else f"{name} is the most robust defence.", sentences


def _narrow_lead(leader: str, other: str) -> str:
    return f"{leader} does best, but its lead over {other} may be chance."


def _kept(name: str, contender: Contender) -> str:
    held = contender.held
    result = contender.result
    # In a partial run, `held` covers only the images that every setting has done.
    base = "the same images" if len(held) == result.nb_images else f"the {result.nb_images:,} that it has done so far"
    figure = Entry.over_seeds(contender.shares)
    attack = _against(contender)
    if contender.is_of_one_attack and (budget := query_budget(result.cell)):
        attack += f" with at most {counted(budget, 'query')} an image"
    if contender.is_of_one_attack and len(contender.results) > 1:
        attack += ". No other attack here hurts it more"
    return (
        f"{name} keeps {figure} of the {counted(len(held), 'attacked image')}, against {attack}. "
        f"With no attack, it gets {result.value.clean_accuracy:.1%} of {base} right."
    )


def _also_kept(contender: Contender) -> str:
    return f"keeps {contender.held.mean():.1%} of the attacked images against {_against(contender)}"


def _against(contender: Contender) -> str:
    """Each names its own attack and radius, since the worst one may differ from the leader's."""
    if contender.is_of_one_attack:
        return f"{contender.result.cell.attack} {contender.result.cell.at_radius}"
    radii = " and ".join(dict.fromkeys(result.cell.at_radius for result in contender.results))
    return f"the worst case of {len(contender.results)} attacks {radii}"


def _audited(run: Run, contender: Contender) -> list[str]:
    cell = contender.result.cell
    audits = run.select("audit", model=cell.model, defence=cell.defence, strength=cell.strength, radius=cell.radius)
    return [f"The study also audits {contender.name} {cell.at_radius}. {_of_audit(audit).headline}" for audit in audits]


def _outdated(results: list[CellResult]) -> str:
    is_outdated = any(result.is_outdated for result in results)
    return " This finding rests on outdated figures, so run the study again." if is_outdated else ""


def _of_models(run: Run, results: list[CellResult], attacks: str) -> Finding:
    """Undefended models and ensembles, each under its worst case over the attacks that all have met."""
    models = grouped(results, lambda result: result.cell.model)
    subject = f"{len(models)} models under {attacks}"
    shared = set.intersection(*({attack_title(result.cell) for result in own} for own in models.values()))
    if not shared:
        return Finding(subject, "There is no ranking.", "No attack was run on all of these models.")
    met = [result for result in results if attack_title(result.cell) in shared]
    reasons = {
        model: "its figure is void" for model, own in grouped(met, lambda r: r.cell.model).items() if why_void(run, own)
    }
    reasons |= {
        model: "it always gives one answer, or is no better than chance" for model in models if is_useless(run, model)
    }
    left_out = "".join(f" {model} is not ranked, since {reason}." for model, reason in reasons.items())
    contenders = ranked(run, met)
    if len(contenders) < 2:
        alone = [_kept(each.result.cell.model, each) for each in contenders]
        return Finding(subject, "There is no ranking.", f"{''.join(alone)}{left_out}".strip())
    if not any(each.held.any() for each in contenders):
        lost = [f"{each.result.cell.model} loses every attacked image to {_against(each)}." for each in contenders]
        return Finding(subject, "No model keeps any robust accuracy.", " ".join(lost) + left_out)
    first, second, *_ = contenders
    leader = first.result.cell.model
    runner_up = second.result.cell.model
    ahead = share_of_all_images(run, first)
    behind = share_of_all_images(run, second)
    p = against_leader(first.held, [each.held for each in contenders[1:]])[0]
    # The test knows nothing of the images that were not attacked, so it cannot confirm a lead that rests on them.
    is_clear = p.value < _SIGNIFICANT and first.held.mean() > second.held.mean()
    unclear = f"{leader} ties with {runner_up}." if ahead == behind else _narrow_lead(leader, runner_up)
    headline = f"{leader} is the most robust." if is_clear else unclear
    sentences = [
        _kept(leader, first),
        f"Next is {runner_up}, which {_also_kept(second)}. {_test_text(p, len(first.held))}",
    ]
    if ahead != first.held.mean() or behind != second.held.mean():
        sentences.append(
            "The ranking also counts the images that a model gets wrong with no attack. Of all images, "
            f"{leader} keeps about {ahead:.1%} and {runner_up} about {behind:.1%}."
        )
    worst = [each.result for each in contenders]
    headline += _price_of_the_lead(run, first.result, worst)
    if all(map(is_unaware, first.results)):
        headline += (
            f" The figure of {leader} may be far too high, because no attack in this ranking allows for a random model."
        )
        sentences.append(_ADD_AWARE_ATTACKS)
    return Finding(subject, headline, " ".join(sentences) + left_out + _outdated(worst))


def _price_of_the_lead(run: Run, leader: CellResult, others: list[CellResult]) -> str:
    """What the most robust model has given up with no attack: whole classes, or much of the others' accuracy."""
    clean = clean_results(run)
    own, *rest = (clean.get(result.cell.subject) for result in [leader, *others])
    if own is None:
        return ""
    text = ""
    best = max(filter(None, rest), key=lambda result: result.value.value, default=own)
    if best.value.value - own.value.value > run.manifest["study"]["max_clean_cost"]:
        text = f" But its clean accuracy is {own.value.value:.1%}, where {best.cell.model} has {best.value.value:.1%}."
    figure = figure_of_clean_images(run, next(iter(own.by_seed.values()))) if "label" in own.columns else None
    if figure is not None and of_classes(figure):
        text += f" It never gets some classes right, such as {figure.by_class[0].name}."
    return text


def _points(fraction: float) -> str:
    return f"{fraction * 100:.1f} points"


def _cost_text(losses: np.ndarray) -> str:
    if len(losses) < 2:
        return "Its cost in clean accuracy has not been measured yet."
    cost = losses.mean()
    reach = margin_of_error(losses)
    start = f"On the {len(losses):,} images that measure clean accuracy, the defence costs"
    if not losses.any():
        return f"{start} nothing."
    interval = f"(95% interval of the cost: {(cost - reach) * 100:.1f} to {(cost + reach) * 100:.1f})"
    if cost <= 0:
        return f"{start} nothing that can be measured: the accuracy rises by {_points(abs(cost))} {interval}."
    return f"{start} {_points(cost)} {interval}."


def _test_text(p: PValue, nb_images: int) -> str:
    verdict = "differ by more than chance" if p.value < _SIGNIFICANT else "are too close to tell apart"
    shown = str(p) if str(p).startswith("<") else f"= {p}"
    corrected = f" That p is corrected for the leader's {p.nb_tests} comparisons." if p.nb_tests > 1 else ""
    return f"The two {verdict} (paired test on {counted(nb_images, 'image')}, p {shown}).{corrected}"


def _of_audit(result: CellResult) -> Finding:
    cell = result.cell
    left = {name: threat.worst_case.shares["robust_accuracy"] for name, threat in result.value.threat_models.items()}
    sound = {name: figure for name, figure in left.items() if not figure.is_void}
    weakest = min(sound, key=lambda name: sound[name].value, default=None)
    proved = result.value.proved
    clean = (proved or next(iter(result.value.threat_models.values())).worst_case).clean_accuracy
    headline = _ALL_VOID if left else ""
    if weakest:
        headline = (
            f"The audit leaves {left[weakest].value:.1%} of the attacked images, against an attacker who "
            f"{THREAT_MODELS[weakest].who}."
        )
    if proved is not None:
        headline = f"{headline} It is proved that no attack can leave less than {proved.robust_accuracy:.1%}.".strip()
    sentences = [
        f"The audit ran on {counted(result.nb_images, 'attacked image')} {cell.at_radius}, and counts each attacker's "
        "best attack on each image.",
        *(f"An attacker who {THREAT_MODELS[name].who} leaves {value}." for name, value in left.items()),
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
    subject = f"Attacks on the ensemble {result.cell.model}"
    ranking = list(ensemble_ranking(result).items())[:2]
    if len(ranking) < 2 or (p := ranking[1][1]) is None:
        return Finding(subject, _ALL_VOID, "The warnings say why.")
    first, second = (named_members(name, result.cell) for name, _ in ranking)
    most, next_most = (result.value[name].all_members for name, _ in ranking)
    return Finding(
        subject,
        f"{first} is the strongest attack." if p.value < _SIGNIFICANT else _narrow_lead(first, second),
        f"At {result.cell.radius}, {first} fools all members at once on {share(most)} of the attacked images. Next is "
        f"{second}, which does so on {next_most.mean():.1%}. {_test_text(p, result.nb_images)}{_outdated([result])}",
    )
