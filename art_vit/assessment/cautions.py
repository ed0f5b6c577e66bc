"""Why an assessment's figures may not mean what they seem to."""

from art_vit.assessment.lineups import Setup
from art_vit.assessment.results import Assessment
from art_vit.assessment.schedule import ENOUGH_TO_LEARN, Schedule
from art_vit.estimators.inputs import real_classes
from art_vit.evaluation.intervals import is_near_chance
from art_vit.evaluation.verdicts import radius_warnings
from art_vit.plurals import counted
from art_vit.threats.constraint import Constraint


def cautions(result: Assessment, setup: Setup, schedule: Schedule) -> list[str]:
    model = setup.estimator
    shards = schedule.finished
    count = len(result.images)
    reasons = dict.fromkeys(reason for figure in result.threat_models.values() for reason in figure.void)
    found = [
        "The figure is void for "
        f"{', '.join(name for name, each in result.threat_models.items() if reason in each.void)}, so do not quote it. "
        f"{reason}"
        for reason in reasons
    ]
    if result.stopped in ("calls", "minutes"):
        found.append(
            f"The limit of {result.stopped} was reached with {count:,} of {counted(result.nb_planned, 'image')} "
            "finished. The figures leave out the unfinished images."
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
            f"The attacks ran on {counted(small, 'image')} in groups of fewer than {ENOUGH_TO_LEARN}. Some attacks "
            "learn from the whole group, so an attacker with more images may do better."
        )
    if any(shard.records["unexplored"].any() for shard in shards):
        found.append(
            "For some images, an attack that sees only labels never got a wrong answer, however much it changed the "
            "image. It had no point to start from, so a better attack may still fool the model on them."
        )
    if setup.traits.answers == "labels" and "queries" in result.threat_models:
        found.append('The model gives no scores, so the attacker of the threat model "queries" has only the labels.')
    if schedule.started_afresh:
        found.append(
            "The model's answers have changed since the earlier work in this folder was done, so none was reused."
        )
    elif schedule.resumed and not setup.traits.has_gradients:
        found.append(
            "Earlier work was reused, because the model still gives the same answers on a sample of images. A sample "
            "cannot show every change, so use an empty folder after a new deployment."
        )
    return found + radius_warnings(Constraint.of(model, result.plan.eps, result.plan.norm))
