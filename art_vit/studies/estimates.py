"""What a study will cost, from timing its own models."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from art_vit.attacks import SubstituteAttack
from art_vit.attacks.adapters.presets import STEPS
from art_vit.attacks.query.query_attack import QueryAttack
from art_vit.data.streams import ImageStream
from art_vit.estimators.views import Answers
from art_vit.studies.cells import Cell
from art_vit.studies.environment import hardware
from art_vit.studies.study_file import StudyLike, load_study
from art_vit.studies.targets import within_memory
from art_vit.studies.validation import Materials, validated

_AUDIT_QUERY_ATTACKS = 6
_BISECTIONS = 8
_WEIGHT_TRIALS = 10
# In input gradients: a third pass, for the weights, joins the forward and the backward one.
_TRAINING_STEP = 1.5


def dry_run(study: StudyLike, *, device: str | None = None) -> str:
    """Validate a study, and list its cells with their queries, gradients and time. Nothing is written."""
    materials = validated(load_study(study), device)
    wanted, size = materials.study.data, len(materials.data)
    counts = {"attacked": min(wanted.images, size)}
    counts["clean"] = size if wanted.clean_images == "all" else min(wanted.clean_images, size)
    clock = _Clock(materials)
    lines, totals, unknown = [f"{'Images':>7} {'Queries':>13} {'Gradients':>11} {'Time':>10}  Cell"], np.zeros(3), 0
    for cell in materials.draft:
        images = counts[cell.image_set]
        cost = _cost(cell, materials, clock, images)
        if cost is None:
            unknown += 1
            lines.append(f"{images:7,} {'?':>13} {'?':>11} {'?':>10}  {cell}")
        else:
            queries, gradients, seconds = images * np.array(cost, float)
            totals += queries, gradients, seconds
            lines.append(f"{images:7,} {queries:13,.0f} {gradients:11,.0f} {_duration(seconds):>10}  {cell}")
    searches = _search_seconds(materials, clock, counts["clean"])
    lines += [
        "",
        f"{len(materials.draft)} cells, at most {totals[0]:,.0f} queries and {totals[1]:,.0f} gradients: about "
        f"{_duration(totals[2] + searches)} on {hardware(materials.targets.plain(materials.first).device)}.",
        "That is for one worker that starts from nothing and spends every budget. Attacks that succeed stop early.",
    ]
    if searches:
        lines.append(f"Of that, {_duration(searches)} go to finding strengths or weights. Defaults stand in above.")
    if unknown:
        lines.append(f"It leaves out the {unknown} cells marked ?, whose attacks have no fixed budget.")
    return "\n".join(lines)


class _Clock:
    """Seconds for each image in a query, a float32 verdict and a gradient. Strengths of a defence count alike."""

    def __init__(self, materials: Materials) -> None:
        self._materials = materials
        self._known: dict[str, tuple[float, ...]] = {}

    def __call__(self, target: dict[str, Any]) -> tuple[float, ...]:
        key = str([target.get("rule"), *((m["model"], [d["name"] for d in m["defences"]]) for m in target["members"])])
        if key not in self._known:
            estimator, study = self._materials.targets.estimator(target), self._materials.study
            # A few large images keep a CPU as busy as a whole batch does.
            enough = study.batch_size if estimator.device.type != "cpu" else 300_000 // np.prod(estimator.input_shape)
            size = max(1, min(int(enough), study.batch_size, study.data.images, len(self._materials.data)))
            self._known[key] = within_memory(lambda count: self._measure(estimator, count), size)[0]
        return self._known[key]

    def _measure(self, estimator: Any, count: int) -> tuple[float, ...]:
        x = ImageStream(self._materials.data, estimator)[np.arange(count)]
        y = np.eye(1, estimator.nb_classes, dtype=np.float32).repeat(count, 0)
        query = _seconds(lambda: estimator.predict(x, count))
        verdict = _seconds(lambda: Answers(estimator).labels(x, count))
        try:
            gradient = _seconds(lambda: estimator.loss_gradient(x, y))
        except ValueError:
            gradient = 3 * query  # The model has none, so only BPDA can ask for one.
        return query / count, verdict / count, gradient / count


def _seconds(work: Callable[[], object]) -> float:
    """The first call warms up."""
    work()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _cost(cell: Cell, materials: Materials, clock: _Clock, images: int) -> tuple[float, float, float] | None:
    """The queries, gradients and seconds for one image."""
    work = cell.work
    is_random = not materials.targets.estimator(work["target"]).is_deterministic
    draws, queries, gradients = work["draws"] if is_random else 1, 0, 0
    if cell.kind == "transfer":
        steps, times = sum(STEPS[name] for name in work["attacks"]), [clock(t) for t in work["models"].values()]
        verdicts = (1 + len(times) * len(work["attacks"])) * draws
        return 0, steps * len(times), sum(verdicts * verdict + steps * gradient for _, verdict, gradient in times)
    if cell.kind == "clean":
        verdicts = draws
    elif cell.kind == "ensemble_attacks":
        members = len(work["target"]["members"])
        gradients = (2 * members + 5) * work["nb_gradients"] * work["nb_draws"]
        times = [clock({"members": [member]}) for member in work["target"]["members"]]
        return 0, gradients * members, sum((2 * members + 6) * draws * t[1] + gradients * t[2] for t in times)
    elif cell.kind == "audit":
        threats, averaged = work["threat_models"], work["nb_gradients"] if is_random else 1
        queries = _AUDIT_QUERY_ATTACKS * work["max_queries"] * ("queries" in threats)
        gradients = work["max_iter"] * (2 * ("public_weights" in threats) + 4 * averaged * ("white_box" in threats))
        verdicts = 4 * draws * sum({"queries": _AUDIT_QUERY_ATTACKS, "white_box": 4}.get(name, 2) for name in threats)
    else:
        attack, verdicts = materials.targets.attack(work, materials.study.batch_size), 2 * draws
        if isinstance(attack, QueryAttack):
            queries = attack.max_queries
        elif isinstance(attack, SubstituteAttack):
            return _substitute_cost(attack, work, clock, verdicts, images)
        elif ":" in work["attack"] or work["attack"] == "AutoAttack":
            return None
        else:
            steps = work["options"].get("max_iter", STEPS.get(work["attack"]) or attack.max_iter)
            gradients = steps * (getattr(attack, "nb_draws", work.get("nb_gradients", 1)) if is_random else 1)
    query, verdict, gradient = clock(work["target"])
    return queries, gradients, queries * query + verdicts * verdict + gradients * gradient


def _substitute_cost(
    attack: SubstituteAttack, work: dict[str, Any], clock: _Clock, verdicts: int, images: int
) -> tuple[float, float, float]:
    """Each round doubles the training set, and the attacked images share that cost."""
    owned, growth = attack.share * len(attack.x_train) / images, 2**attack.nb_rounds
    steps, crafted = attack.nb_epochs * owned * (2 * growth - 1), owned * (growth - 1) + attack.max_iter
    gradient = clock({"members": [{"model": work["substitute"]["model"], "defences": []}]})[2]
    seconds = (owned * growth + verdicts) * clock(work["target"])[1] + (_TRAINING_STEP * steps + crafted) * gradient
    return owned * growth, steps + crafted, seconds


def _search_seconds(materials: Materials, clock: _Clock, nb_clean: int) -> float:
    study, seconds = materials.study, 0.0

    def plain(name: str) -> tuple[float, ...]:
        return clock({"members": [{"model": name, "defences": []}]})

    searches = {(name, d.name, d.max_drop) for d in study.defences for name in d.models or study.models}
    searches |= {(audit.model, audit.defence, audit.max_drop) for audit in study.audits}
    for name, _, max_drop in searches:
        if max_drop is not None:
            seconds += _BISECTIONS * nb_clean * study.clean_draws * plain(name)[1]
    for section in study.ensemble_attacks:
        passes = _WEIGHT_TRIALS * section.held_out * section.nb_gradients * section.nb_draws
        seconds += sum(passes * plain(member.model)[2] for member in study.ensembles[section.ensemble].members)
    return seconds


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.1f} s"
