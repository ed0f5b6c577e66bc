"""Why an assessment's figures may not mean what they seem to."""

from art_vit.assessment.lineups import Setup
from art_vit.assessment.results import Assessment
from art_vit.assessment.schedule import ENOUGH_TO_LEARN, Schedule
from art_vit.estimators.inputs import real_classes
from art_vit.evaluation.constraint import Constraint
from art_vit.evaluation.intervals import is_near_chance
from art_vit.evaluation.verdicts import radius_warnings


def cautions(result: Assessment, setup: Setup, schedule: Schedule) -> list[str]:
    model, shards, count = setup.estimator, schedule.finished, len(result.images)
    reasons = dict.fromkeys(reason for figure in result.threat_models.values() for reason in figure.void)
    found = [
        f"Void for {', '.join(name for name, each in result.threat_models.items() if reason in each.void)}: {reason}"
        for reason in reasons
    ]
    if result.stopped in ("calls", "minutes"):
        found.append(
            f"The limit of {result.stopped} was reached with {count:,} of {result.nb_planned:,} images finished. The "
            "others count in no figure."
        )
    if is_near_chance(result.clean_accuracy, count, real_classes(model)):
        found.append(
            f"Clean accuracy is {result.clean.value:.1%}, near chance. Check the labels and the normalisation."
        )
    if unknown := getattr(model, "unknown_labels", None):
        commonest = ", ".join(sorted(unknown, key=unknown.get, reverse=True)[:5])
        found.append(
            f"The endpoint gave labels that fit none of the classes, such as {commonest}. They count as wrong."
        )
    if small := sum(len(shard.images) for shard in shards if len(shard.images) < ENOUGH_TO_LEARN):
        found.append(
            f"{small} images were attacked in groups of fewer than {ENOUGH_TO_LEARN}. Some attacks learn from the "
            "whole group, so an attacker with more images may do better."
        )
    if any(shard.records["unexplored"].any() for shard in shards):
        found.append("For some images, an attack on labels met no wrong answer at any distance, so it had no lead.")
    if setup.traits.answers == "labels" and "queries" in result.threat_models:
        found.append("The model gives no scores, so the attacker under queries has only the labels.")
    if schedule.started_afresh:
        found.append("The model no longer answers as it did when this folder's work was done, so none was reused.")
    elif schedule.resumed and not setup.traits.has_gradients:
        found.append(
            "Earlier work was reused, since the model answered a sample as it did then. That cannot show every change, "
            "so after a new deployment, use an empty folder."
        )
    return found + radius_warnings(Constraint.of(model, result.plan.eps, result.plan.norm))
