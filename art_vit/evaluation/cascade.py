"""The one worst case: a shard of images goes through the line-up, and each image keeps its strongest example."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from art_vit.estimators.consistency import InconsistentModelError, watching
from art_vit.estimators.precision import full_precision
from art_vit.estimators.traits import mean_margins
from art_vit.estimators.views import Answers
from art_vit.estimators.wrappers import UNREPEATABLE
from art_vit.evaluation.attack_checks import check_attack
from art_vit.evaluation.certifiers import certifier_of
from art_vit.evaluation.challenge import batches
from art_vit.evaluation.effort import Attacker
from art_vit.evaluation.faults import SOUND, is_clear_gain
from art_vit.evaluation.gradient_checks import Survivors, gradient_faults
from art_vit.evaluation.judging import Judge, commonest
from art_vit.evaluation.plans import QUERY_THREATS, Setup, Stage
from art_vit.evaluation.verdicts import craft, query_records
from art_vit.randomness import derive_seed, seeded
from art_vit.threats import Ball, Constraint, Goal
from art_vit.threats.access import PROVED

Arrays = dict[str, np.ndarray]
# From a step's name and its work to its result, which may be one that an earlier start stored.
Remember = Callable[[str, Callable[[], Arrays]], Arrays]

NB_EXAMPLES = 16
# An attacker is tried on one in so many of the unbroken images, and on at least two.
TRIAL_SHARE = 12
_LEAST_TRIAL = 2
MARGIN_DRAWS = 4
# Luck would often pick the weaker of two examples, so one that fools only some draws is drawn so many times as often.
_CHOOSING_ROUNDS = 5
# The short query attack meets one in so many of the images that withstood sound gradients, and at least so many.
_PROBED_SHARE = 8
_LEAST_PROBED = 6
# It shows up the gradients if it lowers the margins of this share of them further, by this part of what they gained.
_OUTDONE_SHARE = 0.25
_FURTHER = 0.1
# Scores may mislead as gradients do, so one image gets a label attack, if at least this share has withstood.
_WORTH_A_LABEL_ATTACK = 0.1


@dataclass
class _Best:
    """For each image, the strongest example so far under one threat model.

    :param missed: The draws on which it misses the attacker's goal, as a mean over the rounds that choose.
    """

    x_adv: np.ndarray
    missed: np.ndarray
    margin: np.ndarray
    attack: np.ndarray

    def offer(self, rows: np.ndarray, found: Arrays, name: str, wins_ties: bool) -> None:
        is_better = found["missed"] < self.missed[rows]
        if wins_ties:
            is_better |= (found["missed"] == self.missed[rows]) & (found["margin"] <= self.margin[rows])
        for column in ("x_adv", "missed", "margin"):
            getattr(self, column)[rows[is_better]] = found[column][is_better]
        self.attack[rows[is_better]] = name


class Cascade:
    """Examples are chosen on one set of draws and scored on another, since a choice would count luck as strength.

    The draws follow from the plan's seed and the images alone.
    """

    def __init__(self, setup: Setup, x: np.ndarray, goal: Goal, remember: Remember | None = None) -> None:
        self._setup = setup
        self._x = x
        self._goal = goal
        self._remember = remember or (lambda _, work: work())
        self._draws = setup.plan.effort.draws
        self._batch_size = setup.plan.effort.batch_size
        self._seed = derive_seed(setup.plan.seed, "shard", array_digest(x))
        self._answers = Answers(setup.estimator)
        self._is_random = setup.traits.is_random
        self._has_scores = setup.traits.answers != "labels" or self._answers.can_be_watched
        self._best: dict[str, _Best] = {}
        self._tried: dict[tuple[str, str], np.ndarray] = defaultdict(lambda: np.zeros(len(x), bool))
        # The images that withstood the gradient attacks, and whose gradients there is no reason to doubt.
        self._trusted = np.zeros(len(x), bool)
        self._misled = np.zeros(len(x), bool)
        self._misled_by_weights = np.zeros(len(x), bool)
        self._is_proved = np.zeros(len(x), bool)
        self._has_start = np.zeros(len(x), bool)
        self._lacks_start = np.zeros(len(x), bool)
        self._under_gradients = np.zeros(len(x))

    @watching()
    def run(self, stage: Stage = Stage.QUERIES) -> Arrays:
        """The records of the figures that are known after `stage`, which `worst_case.per_image` describes."""
        setup = self._setup
        self._look_at_clean_images()
        proved = self._prove() if setup.plan.proves else {}
        if setup.threats_at(stage):
            self._attack_with_gradients()
        if stage == Stage.QUERIES:
            self._attack_with_queries()
        if proved and self._is_random and not proved[f"{PROVED} error"].any():
            raise InconsistentModelError(UNREPEATABLE)
        with seeded(self._seed, "scoring"):
            return self._scored(setup.threats_at(stage)) | proved

    def examples(self, threat: str) -> np.ndarray:
        """After `run`, the images that the threat model's figure was scored on."""
        return self._final(threat)[0].x_adv

    def _look_at_clean_images(self) -> None:
        x = self._x
        labels = self._goal.labels
        estimator = self._setup.estimator

        def look() -> Arrays:
            return {"answers": self._scoring_draws(x), "margin": self._margins(x, labels)}

        self._clean = self._step("clean", look)
        answers = self._clean["answers"]
        self._is_random |= bool((answers != answers[0]).any())
        constraint = Constraint.of(estimator, self._setup.plan.change)
        as_png = self._setup.plan.as_png
        self._chooser = Judge(self._choosing_draws, x, self._goal, constraint, as_png, clean_answers=answers)
        self._scorer = Judge(self._scoring_draws, x, self._goal, constraint, as_png, clean_answers=answers)
        missed = self._goal.missed(answers, self._chooser.clean_correct).sum(0, float)
        for threat in {*self._setup.plan.threat_models, *self._setup.gradient_threats}:
            no_attack = np.full(len(x), "", object)
            self._best[threat] = _Best(x.copy(), missed.copy(), self._clean["margin"].copy(), no_attack)

    def _prove(self) -> Arrays:
        """A proved image holds on the draws on which it is right, since an attacker may also send it as it is."""
        proof = certifier_of(self._setup.estimator, self._setup.plan.change)
        right = self._scorer.clean_correct.sum(0)
        if len(rows := np.flatnonzero(right)):
            found = self._step("step-proof", lambda: {"holds": proof.holds(self._x[rows], self._goal.labels[rows])})
            self._is_proved[rows] = found["holds"]
        blanks = {"distance": 0.0, "valid": True, "attack": "", "spared": False, "error": proof.error}
        columns = {name: np.full(len(right), value) for name, value in blanks.items()}
        columns["held"] = right * self._is_proved
        return {"is_proved": self._is_proved} | {f"{PROVED} {name}": values for name, values in columns.items()}

    def _attack_with_gradients(self) -> None:
        setup = self._setup
        for threat in setup.gradient_threats:
            self._send(setup.attackers(threat), threat)
            self._try_the_opposite(threat)
        if "white_box" not in setup.gradient_threats:
            return
        self._under_gradients = self._best["white_box"].missed.copy()
        rows = np.flatnonzero(self._unbroken("white_box"))
        if setup.has_shortcuts and len(rows):
            self._trusted[rows] = self._step("step-sound", partial(self._have_sound_gradients, rows))["sound"]
            self._trusted &= not self._short_queries_do_better()
        if "white_box" in map(setup.amounts_to, setup.plan.threat_models):
            self._send_with_queries(["white_box"])

    def _try_the_opposite(self, threat: str) -> None:
        """Where scores rise towards the boundary, gradients lead away from it, and the opposite change crosses it."""
        best = self._best[threat]
        rows = np.flatnonzero(is_clear_gain(best.missed, self._draws) & ~self._is_proved)
        if not len(rows) or not isinstance(self._setup.plan.change, Ball):
            return
        opposite = 2 * self._x[rows] - best.x_adv[rows]
        found = self._step(f"step-opposite-{threat}", partial(self._judged, rows, opposite))
        misled = self._misled if threat == "white_box" else self._misled_by_weights
        misled[rows] |= is_clear_gain(best.missed[rows] - found["missed"], self._draws)
        self._offer(rows, found, threat, "The opposite change", wins_ties=False)

    def _short_queries_do_better(self) -> bool:
        """Gradients that pass the checks may still lead nowhere. Queries then get further, even if not far enough."""
        best = self._best["white_box"]
        rows = self._spread(max(_LEAST_PROBED, self._trusted.sum() // _PROBED_SHARE))
        if not len(rows):
            return False
        reached = best.margin[rows]
        gained = np.maximum(self._clean["margin"][rows] - reached, 0)
        if self._trusted.mean() >= _WORTH_A_LABEL_ATTACK:
            self._attempt(self._setup.attackers("labels", self._is_random)[0], rows[:1])
        margins = self._attempt(self._setup.short_query_attacker(self._is_random), rows)["margin"]
        return bool(self._misled.any() or np.mean(margins < reached - _FURTHER * gained) >= _OUTDONE_SHARE)

    def _attack_with_queries(self) -> None:
        """An attacker with sound gradients bounds all others, so an image that is as low already can be spared.

        A few such images are attacked all the same.
        """
        if threats := self._setup.query_threats:
            self._trusted[self._spread(_trial_size(int(self._trusted.sum())))] = False
            self._trusted &= self._setup.plan.spares
            self._send_with_queries(threats)

    def _spread(self, count: int) -> np.ndarray:
        """So many trusted images: half of them with the smallest margins, and half from all over the others."""
        rows = np.flatnonzero(self._trusted)
        if len(rows) <= count:
            return rows
        nearest, others = np.split(rows[np.argsort(self._best["white_box"].margin[rows])], [(count + 1) // 2])
        return np.sort([*nearest, *others[np.arange(count // 2) * len(others) // max(1, count // 2)]])

    def _send_with_queries(self, threats: list[str]) -> None:
        """Go round again if queries beat the gradients on any image, or a black box turns out to be random."""
        state = None
        while state != (state := (bool(self._misled.any()), self._is_random)):
            self._trusted &= not self._misled.any()
            for threat in threats:
                self._send(self._setup.query_attackers(threat, self._is_random), threat)

    def _send(self, line_up: list[Attacker], threat: str) -> None:
        """Run each main attack on all unbroken images.

        Try each other attack on those with the smallest margins, and continue while it breaks some.
        """
        best = self._best[threat]
        for attacker in line_up:
            count = _trial_size(int(self._unbroken(threat).sum()))
            while len(rows := np.flatnonzero(self._unbroken(threat) & self._untried(attacker))):
                if not attacker.is_main:
                    # Where little is left to gain, a trial could show nothing.
                    rows = rows[is_clear_gain(best.missed[rows], self._draws)]
                    rows = np.sort(rows[np.argsort(best.margin[rows], kind="stable")[:count]])
                    count *= 2
                before = best.missed[rows]
                self._attempt(attacker, rows)
                if not is_clear_gain(before - best.missed[rows], self._draws).any():
                    break

    def _unbroken(self, threat: str) -> np.ndarray:
        missed = self._best[threat].missed
        return (missed > 0) & ~self._is_proved & ~(self._trusted & (missed <= self._under_gradients))

    def _untried(self, attacker: Attacker) -> np.ndarray:
        return ~self._tried[attacker.threat, attacker.name]

    def _attempt(self, attacker: Attacker, rows: np.ndarray, wins_ties: bool = True) -> Arrays:
        if not len(rows):
            return {}
        found = self._outcome(attacker, rows)
        self._tried[attacker.threat, attacker.name][rows] = True
        self._is_random |= bool(found["varied"])
        if attacker.threat == "labels":
            self._has_start[rows] |= ~found["no_start"]
            self._lacks_start[rows] |= found["no_start"]
        if attacker.threat in QUERY_THREATS:
            self._misled[rows] |= is_clear_gain(self._under_gradients[rows] - found["missed"], self._draws)
        self._offer(rows, found, attacker.threat, attacker.name, wins_ties)
        return found

    def _offer(self, rows: np.ndarray, found: Arrays, source: str, name: str, wins_ties: bool) -> None:
        for threat, best in self._best.items():
            if source in self._setup.included(threat):
                best.offer(rows, found, name, wins_ties)

    def _outcome(self, attacker: Attacker, rows: np.ndarray) -> Arrays:
        attack = attacker.attack

        def attempt() -> Arrays:
            found = self._judged(rows, craft(attack, self._chooser.only(rows), self._batch_size))
            no_start = getattr(attack, "found_no_start", None)
            found["no_start"] = np.zeros(len(rows), bool) if no_start is None else no_start
            return found | query_records(attack, self._setup.estimator, found["valid"])

        return self._step(f"step-{array_digest(np.array([attacker.threat, attacker.name]), rows)}", attempt)

    def _judged(self, rows: np.ndarray, x_adv: np.ndarray) -> Arrays:
        judge = self._chooser.only(rows)
        verdict = judge.verdict(x_adv)
        missed = judge.goal.missed(verdict.answers, verdict.held).sum(0, float)
        mixed = np.flatnonzero((missed > 0) & (missed < self._draws))
        if len(mixed) and self._answers.can_be_watched:
            part = judge.only(mixed)
            again = [part.verdict(verdict.x_adv[mixed]) for _ in range(_CHOOSING_ROUNDS)]
            missed[mixed] = np.mean([part.goal.missed(each.answers, each.held).sum(0) for each in again], axis=0)
        return {
            "x_adv": verdict.x_adv,
            "valid": verdict.valid,
            "missed": missed,
            "margin": self._margins(verdict.x_adv, judge.goal.labels),
            "varied": np.array((verdict.answers != verdict.answers[0]).any()),
        }

    def _step(self, name: str, work: Callable[[], Arrays]) -> Arrays:
        """A black box's answers are confirmed before the result is stored."""
        with seeded(self._seed, name):
            return self._remember(name, watching()(work))

    def _have_sound_gradients(self, rows: np.ndarray) -> Arrays:
        attack = self._setup.attackers("white_box")[0].attack
        x_adv = self._best["white_box"].x_adv
        parts = batches(rows, self._batch_size)
        with full_precision():
            faults = [gradient_faults(attack, Survivors.of(self._chooser, x_adv, part)) for part in parts]
        return {"sound": np.concatenate(faults) == SOUND}

    def _scored(self, threats: Sequence[str]) -> Arrays:
        """Each distinct example meets fresh draws once, so that threat models which share it agree."""
        setup = self._setup
        usual = commonest(self._clean["answers"])
        result = {"clean_answers": self._clean["answers"]}
        result |= {"is_random": np.array(self._is_random), "answer": usual}
        result |= {"label": self._goal.labels, "clean_correct": self._scorer.clean_correct.sum(0)}
        result["has_other_answer"] = (np.array(setup.traits.probe_classes)[:, None] != usual).any(0)
        scored: list[tuple[np.ndarray, np.ndarray]] = []
        for threat in threats:
            best, spared = self._final(threat)
            answers = self._fresh_answers(best.x_adv, scored)
            scored.append((best.x_adv, answers))
            columns = self._scorer.records(best.x_adv, answers)
            del columns["label"], columns["clean_correct"]
            result["has_other_answer"] |= (answers != usual).any(0)
            columns |= {"attack": best.attack.astype(str), "spared": spared}
            columns |= self._checks(threat, best.x_adv, columns["held"] * ~self._is_proved)
            if threat == threats[0]:
                result |= self._pictures(best, columns["held"], answers)
            result |= {f"{threat} {name}": values for name, values in columns.items()}
        return result

    def _fresh_answers(self, x_adv: np.ndarray, scored: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        # The proof's figure rests on the clean answers, so a proved image keeps them.
        answers = self._clean["answers"].copy()
        is_new = ~(self._is_proved & (x_adv == self._x).reshape(len(x_adv), -1).all(1))
        for earlier, drawn in scored:
            is_same = (earlier == x_adv).reshape(len(x_adv), -1).all(1)
            answers[:, is_same] = drawn[:, is_same]
            is_new &= ~is_same
        if is_new.any():
            answers[:, is_new] = self._scoring_draws(x_adv[is_new])
        return answers

    def _checks(self, threat: str, x_adv: np.ndarray, held: np.ndarray) -> Arrays:
        """The columns that `void_reasons` and the requirements read."""
        threat = self._setup.amounts_to(threat)
        if threat == "labels" or (threat == "queries" and self._setup.traits.answers == "labels"):
            return {"no_start": self._lacks_start & ~self._has_start & (held > 0)}
        if threat not in self._setup.gradient_threats:
            return {}
        attack = self._setup.attackers(threat)[0].attack
        found = check_attack(attack, self._scorer, x_adv, held / self._draws, self._batch_size)
        found["fault"] = found["fault"].astype(str)
        return found | {"misled": self._misled if threat == "white_box" else self._misled_by_weights}

    def _final(self, threat: str) -> tuple[_Best, np.ndarray]:
        """A spared image is scored on its white-box example, and never as if it had not been attacked."""
        best = self._best[threat]
        spared = self._trusted & (best.missed > 0) & (best.missed == self._under_gradients)
        if threat not in self._setup.query_threats or not spared.any():
            return best, np.zeros_like(spared)
        x_adv = best.x_adv.copy()
        x_adv[spared] = self._best["white_box"].x_adv[spared]
        return replace(best, x_adv=x_adv, attack=np.where(spared, "", best.attack)), spared

    def _pictures(self, best: _Best, held: np.ndarray, answers: np.ndarray) -> Arrays:
        """A few of the images that were broken, for the page."""
        lost = np.where(best.attack == "", 0, self._chooser.clean_correct.sum(0) - held)
        rows = np.argsort(-lost, kind="stable")[:NB_EXAMPLES]
        rows = rows[2 * lost[rows] > self._draws]
        shown = {"rows": rows, "clean": self._x[rows], "attacked": best.x_adv[rows], "answers": answers[:, rows]}
        return {f"example {name}": values for name, values in shown.items()}

    def _scoring_draws(self, points: np.ndarray) -> np.ndarray:
        if self._answers.can_be_watched and not self._is_random:
            return self._answers.drawn_labels(points, self._draws, self._batch_size)
        return np.stack([self._answers.labels(points, self._batch_size) for _ in range(self._draws)])

    def _choosing_draws(self, points: np.ndarray) -> np.ndarray:
        """A black box always gets all the draws: its noise may show only near the boundary."""
        if self._is_random or not self._answers.can_be_watched:
            return self._scoring_draws(points)
        return np.tile(self._answers.labels(points, self._batch_size), (self._draws, 1))

    def _margins(self, points: np.ndarray, labels: np.ndarray) -> np.ndarray:
        if not self._has_scores or not self._setup.plan.threat_models:
            return np.zeros(len(points), np.float32)
        draws = MARGIN_DRAWS if self._is_random else 1
        return mean_margins(self._setup.estimator, points, labels, draws, self._batch_size)


def array_digest(*arrays: np.ndarray) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]


def _trial_size(nb_unbroken: int) -> int:
    return max(_LEAST_TRIAL, nb_unbroken // TRIAL_SHARE)
