"""One shard of images through the attackers, each of which meets only the images that still stand."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from art_vit.assessment.journal import CLEAN, RESULT, Arrays, Steps, array_digest
from art_vit.assessment.lineups import Attacker, Setup
from art_vit.assessment.observation import mean_margins, witness
from art_vit.estimators.meter import Meter
from art_vit.estimators.precision import full_precision
from art_vit.estimators.views import Answers
from art_vit.evaluation import Constraint, Goal, Judge
from art_vit.evaluation.attack_checks import check_attack
from art_vit.evaluation.faults import SOUND
from art_vit.evaluation.gradient_checks import Survivors, gradient_faults
from art_vit.evaluation.verdicts import craft
from art_vit.randomness import derive_seed, seeded

# Raised when a correction here changes results, so that stored ones are not reused.
REVISION = 0
NB_EXAMPLES = 16
# An attacker is tried on one in so many of the images that stand, and on at least two.
_TRIAL_SHARE = 12
_LEAST_TRIAL = 2
# The share of the draws that an attack must win on one image, to show more than luck.
_CLEAR_GAIN = 0.4
_MARGIN_DRAWS = 4


@dataclass
class _Best:
    """For each image, the strongest example so far under one threat model. `held` counts the draws that choose."""

    x_adv: np.ndarray
    held: np.ndarray
    margin: np.ndarray
    attack: np.ndarray

    def offer(self, rows: np.ndarray, found: Arrays, name: str) -> None:
        held = found["held"]
        margin = found["margin"]
        better = (held < self.held[rows]) | ((held == self.held[rows]) & (margin <= self.margin[rows]))
        rows = rows[better]
        self.x_adv[rows] = found["x_adv"][better]
        self.held[rows] = held[better]
        self.margin[rows] = margin[better]
        self.attack[rows] = name


class Cascade:
    """Examples are chosen on one set of draws and scored on another, since a choice would count luck as strength."""

    def __init__(self, setup: Setup, x: np.ndarray, labels: np.ndarray, start: int, steps: Steps, meter: Meter) -> None:
        self._setup = setup
        self._plan = setup.plan
        self._x = x
        self._steps = steps
        self._meter = meter
        self._seed = derive_seed(setup.plan.seed, "shard", start)
        self._answers = Answers(setup.estimator)
        self._goal = Goal(labels)
        self._is_random = setup.traits.is_random
        self._has_scores = setup.traits.answers != "labels" or self._answers.can_be_watched
        self._best: dict[str, _Best] = {}
        self._tried: dict[tuple[str, str], np.ndarray] = {}
        self._spared, self._misled, self._unexplored = np.zeros((3, len(x)), bool)
        self._under_gradients = np.zeros(len(x), np.int64)

    def run(self) -> Arrays:
        if (result := self._steps.get(RESULT)) is None:
            self._look_at_clean_images()
            self._attack_with_gradients()
            self._attack_with_queries()
            with seeded(self._seed, RESULT):
                result = self._scored()
            self._steps.put(RESULT, result)
        return result

    def _look_at_clean_images(self) -> None:
        x = self._x
        labels = self._goal.labels
        plan = self._plan
        estimator = self._setup.estimator

        def look() -> Arrays:
            found = {"answers": self._scoring_draws(x), "margin": self._margins(x, labels)}
            return found | {
                "witness": witness(estimator, x, labels, plan.batch_size) if self._has_scores else np.zeros(0)
            }

        self._clean = self._step(CLEAN, look)
        answers = self._clean["answers"]
        self._is_random |= bool((answers != answers[0]).any())
        constraint = Constraint.of(estimator, plan.eps, plan.norm)
        as_png = getattr(estimator, "quantised", False)

        def judge(draw: Callable[[np.ndarray], np.ndarray]) -> Judge:
            # A judge asks about `x` itself only once, for the clean answers, which are known already.
            return Judge(lambda points: answers if points is x else draw(points), x, self._goal, constraint, as_png)

        self._chooser, self._scorer = judge(self._choosing_draws), judge(self._scoring_draws)
        held = self._chooser.clean_correct.sum(0)
        for threat in {*plan.threat_models, *self._setup.gradient_threats}:
            self._best[threat] = _Best(x.copy(), held.copy(), self._clean["margin"].copy(), np.full(len(x), "", object))

    def _attack_with_gradients(self) -> None:
        setup = self._setup
        for threat in setup.gradient_threats:
            self._send(setup.with_gradients(threat), threat)
        if "white_box" not in self._best:
            return
        best = self._best["white_box"]
        self._under_gradients = best.held.copy()
        if self._plan.spares and len(rows := np.flatnonzero(best.held)):
            self._spared[rows] = self._step("step-sound", partial(self._have_sound_gradients, rows))["sound"]
            self._attempt(setup.briefly(self._is_random), np.flatnonzero(self._spared))

    def _attack_with_queries(self) -> None:
        """An attacker with sound gradients bounds all others, so an image that is as low already can be spared.

        A few such images are attacked all the same. If queries beat the gradients anywhere, none is spared.
        """
        rows = np.flatnonzero(self._spared)
        if len(rows):
            nearest = rows[np.argsort(self._best["white_box"].margin[rows])]
            count = _trial_size(len(rows))
            self._spared[nearest[: (count + 1) // 2]] = False
            self._spared[nearest[len(rows) // 2 :][: count // 2]] = False
        for _ in range(2):
            self._spared &= not self._misled.any()
            for threat in self._setup.query_threats:
                self._send(self._setup.with_queries(threat, self._is_random), threat)
            if not (self._misled.any() and self._spared.any()):
                break

    def _send(self, lineup: list[Attacker], threat: str) -> None:
        """A lead meets every image that stands. Any other starts on the nearest to falling, and goes on if it gains."""
        best = self._best[threat]
        for attacker in lineup:
            tried = self._tried.setdefault((attacker.threat, attacker.name), np.zeros(len(self._x), bool))
            count = _trial_size(int(self._standing(threat).sum()))
            while len(rows := np.flatnonzero(self._standing(threat) & ~tried)):
                if not attacker.leads:
                    # Where little is left to gain, a trial could show nothing.
                    rows = rows[best.held[rows] >= _CLEAR_GAIN * self._plan.draws]
                    rows = np.sort(rows[np.argsort(best.margin[rows], kind="stable")[:count]])
                before = best.held[rows]
                tried[rows] = True
                count = 2 * count
                self._attempt(attacker, rows)
                if not (before - best.held[rows] >= _CLEAR_GAIN * self._plan.draws).any():
                    break

    def _standing(self, threat: str) -> np.ndarray:
        held = self._best[threat].held
        return (held > 0) & ~(self._spared & (held <= self._under_gradients))

    def _attempt(self, attacker: Attacker, rows: np.ndarray) -> None:
        if not len(rows):
            return
        part = self._chooser.only(rows)

        def attempt() -> Arrays:
            with warnings.catch_warnings(record=True, action="always") as caught:
                x_adv = craft(attacker.attack, part, self._plan.batch_size)
            verdict = part.verdict(x_adv)
            return {
                "x_adv": verdict.x_adv,
                "held": verdict.held.sum(0),
                "margin": self._margins(verdict.x_adv, part.goal.labels),
                "varied": np.array((verdict.answers != verdict.answers[0]).any()),
                "unexplored": np.array(any("no adversarial point" in str(each.message) for each in caught)),
            }

        found = self._step(f"step-{array_digest(np.array([attacker.threat, attacker.name]), rows)}", attempt)
        self._is_random |= bool(found["varied"])
        self._unexplored[rows] |= found["unexplored"]
        self._misled[rows] |= self._under_gradients[rows] - found["held"] > _CLEAR_GAIN * self._plan.draws
        for threat, best in self._best.items():
            if attacker.threat in self._setup.included(threat):
                best.offer(rows, found, attacker.name)

    def _step(self, name: str, compute: Callable[[], Arrays]) -> Arrays:
        if (found := self._steps.get(name)) is not None:
            return found
        steps = Steps() if self._answers.can_be_watched else self._steps
        with seeded(self._seed, name), steps.recording(name) as self._meter.relay:
            try:
                found = compute()
            finally:
                self._meter.relay = None
        self._steps.put(name, found)
        return found

    def _have_sound_gradients(self, rows: np.ndarray) -> Arrays:
        attack = self._checked_attacker("white_box").attack
        x_adv = self._best["white_box"].x_adv
        parts = np.array_split(rows, -(-len(rows) // self._plan.batch_size))
        with full_precision():
            faults = [gradient_faults(attack, Survivors.of(self._chooser, x_adv, part)) for part in parts]
        return {"sound": np.concatenate(faults) == SOUND}

    def _checked_attacker(self, threat: str) -> Attacker:
        return next(each for each in self._setup.with_gradients(threat) if not each.name.endswith("few draws"))

    def _scored(self) -> Arrays:
        """Each distinct example meets fresh draws once, so that threat models which share it agree."""
        setup = self._setup
        draws = self._plan.draws
        result = {"clean_answers": self._clean["answers"], "witness": self._clean["witness"]}
        result |= {"misled": self._misled, "unexplored": self._unexplored, "is_random": np.array(self._is_random)}
        scored: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        for threat in self._plan.threat_models:
            best, spared = self._final(threat)
            held = np.full(len(self._x), -1)
            answers = np.zeros((draws, len(self._x)), np.int64)
            for x_adv, known, drawn in scored:
                same = (x_adv == best.x_adv).reshape(len(x_adv), -1).all(1)
                held[same] = known[same]
                answers[:, same] = drawn[:, same]
            if len(rows := np.flatnonzero(held < 0)):
                verdict = self._scorer.only(rows).verdict(best.x_adv[rows])
                held[rows] = verdict.held.sum(0)
                answers[:, rows] = verdict.answers
            scored.append((best.x_adv, held, answers))
            columns = {"held": held, "attack": best.attack.astype(str), "spared": spared}
            if threat in ("white_box", "public_weights"):
                attacker = self._checked_attacker("white_box" if setup.weights_tell_all else threat)
                faults = check_attack(attacker.attack, self._scorer, best.x_adv, held / draws, self._plan.batch_size)
                columns |= {"fault": faults["fault"].astype(str), "fault_weight": faults["fault_weight"]}
            if threat == self._plan.threat_models[0]:
                result |= self._examples(best, held, answers)
            result |= {f"{threat} {name}": values for name, values in columns.items()}
        return result

    def _final(self, threat: str) -> tuple[_Best, np.ndarray]:
        """A spared image is scored on its white-box example, and never as if it had not been attacked."""
        best = self._best[threat]
        spared = self._spared & (best.held > 0) & ~self._standing(threat) & (threat in self._setup.query_threats)
        if threat == "white_box" or not spared.any():
            return best, np.zeros_like(spared)
        x_adv = best.x_adv.copy()
        x_adv[spared] = self._best["white_box"].x_adv[spared]
        return replace(best, x_adv=x_adv, attack=np.where(spared, "", best.attack)), spared

    def _examples(self, best: _Best, held: np.ndarray, answers: np.ndarray) -> Arrays:
        lost = np.where(best.attack == "", 0, self._chooser.clean_correct.sum(0) - held)
        rows = np.argsort(-lost, kind="stable")[:NB_EXAMPLES]
        rows = rows[2 * lost[rows] > self._plan.draws]
        shown = {"rows": rows, "clean": self._x[rows], "attacked": best.x_adv[rows], "answers": answers[:, rows]}
        return {f"example {name}": values for name, values in shown.items()}

    def _scoring_draws(self, points: np.ndarray) -> np.ndarray:
        if self._answers.can_be_watched and not self._is_random:
            return self._answers.drawn_labels(points, self._plan.draws, self._plan.batch_size)
        return np.stack([self._answers.labels(points, self._plan.batch_size) for _ in range(self._plan.draws)])

    def _choosing_draws(self, points: np.ndarray) -> np.ndarray:
        """A black box always gets all the draws: its noise may show only near the boundary."""
        if self._is_random or not self._answers.can_be_watched:
            return self._scoring_draws(points)
        return np.tile(self._answers.labels(points, self._plan.batch_size), (self._plan.draws, 1))

    def _margins(self, points: np.ndarray, labels: np.ndarray) -> np.ndarray:
        if not self._has_scores:
            return np.zeros(len(points), np.float32)
        draws = _MARGIN_DRAWS if self._is_random else 1
        return mean_margins(self._setup.estimator, points, labels, draws, self._plan.batch_size)


def _trial_size(nb_standing: int) -> int:
    return max(_LEAST_TRIAL, nb_standing // _TRIAL_SHARE)
