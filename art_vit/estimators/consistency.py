"""Whether a black box answered as one model from start to end.

An attack that meets an outage or a redeployment fails, and the model would seem robust. So inside `watching()`, some
images are asked about again at short intervals and at the end: a few canaries of different classes, and a few from
each spell of one constant answer. A random model changes its answers too, but it does not stay with the new ones.
"""

import math
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from itertools import combinations

import numpy as np

from art_vit.errors import UserError
from art_vit.estimators.answer_records import Record, Spell, distance
from art_vit.estimators.interface import Classifier
from art_vit.estimators.meter import Predict
from art_vit.models.switches import holding
from art_vit.randomness import seeded

# A check is due after so many answers, or later where the last one cost more than this share of the images or calls.
_ANSWERS_BETWEEN_CHECKS = 512
_COST = 0.035
# A check takes one canary and one spell for so many answers.
_ANSWERS_PER_SAMPLE = 128
_MOST_SPELLS = 8
# The canaries are the first images, then some of other classes, then blends of two classes.
_NB_FIRST = 10
_NB_OF_OTHER_CLASSES = 4
_NB_BLENDS = 16
_SHORTEST_SPELL = 6
# A spell keeps its images without their batch where that is larger, since all spells may touch over a hundred batches.
_MOST_BATCH_BYTES = 2 * 2**20
# Two queries are about one image if they differ by less than this share of what the first images do.
_SAME_IMAGE = 0.5
# A new answer is a change once it has lasted as long as a random model's would once in so many times. Several images
# need less, and `_MOST_ROUNDS` at most. Their odds do not multiply, since a batch may share one draw.
_ODDS_FOR_ONE = 10**6
_ODDS_FOR_SEVERAL = 10**4
# Spells are picked from all the answers, so they must be far less likely.
_ODDS_FOR_A_SPELL = 10**9
_ENOUGH_IMAGES = 3
_MOST_ROUNDS = 500
_MOST_FOLLOWED = 6


class InconsistentModelError(UserError):
    """The model had an outage, or was replaced. Nothing that was stored about it may be used again."""


class _Watch:
    """Follows the answers of one black box."""

    def __init__(self, estimator: Classifier) -> None:
        self._estimator = estimator
        self._canaries: dict[int, Record] = {}
        self._has_blends = False
        self._spell = Spell()
        self._spells: list[Spell] = []
        self._frequencies: Counter[bytes] = Counter()
        self._batch_size = 1
        self._nb_calls = 0
        self._nb_rounds = 0
        self._distances: list[float] = []
        self._least_distance = 0.0
        # The images and the calls that the checks so far have cost beyond their share of all.
        self._debt = np.zeros(2)
        self.nb_unconfirmed = 0

    def ask(self, predict: Predict, x: np.ndarray) -> np.ndarray:
        self._predict = predict
        batch = np.array(x)
        with holding(_watches, None):
            answered = predict(x)
        if not len(batch) or len(answered) != len(batch):
            return answered
        self._batch_size = max(self._batch_size, len(batch))
        is_asked_alone = self._images_per_call == 1
        for position, answer in enumerate(_rows(answered)):
            alone = Record(batch[[position]], 0, answer)
            record = alone if is_asked_alone else Record(batch, position, answer)
            self._follow_canaries(record)
            call = self._nb_calls + position // self._images_per_call
            self._follow_spell(alone if batch.nbytes > _MOST_BATCH_BYTES else record, call)
        self._nb_calls += self._cost_of(batch)[1]
        self._debt = np.maximum(0, self._debt - _COST * self._cost_of(batch))
        self.nb_unconfirmed += len(batch)
        if self.nb_unconfirmed >= _ANSWERS_BETWEEN_CHECKS and not self._debt.any():
            self.check(self.nb_unconfirmed // _ANSWERS_PER_SAMPLE)
            self.add_blends()
        return answered

    def check(self, count: int | None = None) -> None:
        """Ask again about `count` canaries, by default all, and about as many of the most surprising spells."""
        self._end_spell()
        self._debt[:] = 0
        canaries = self._next_canaries(count)
        samples = [record for spell in self._spells[:count] for record in spell.sample]
        # The canaries go first. If they are right, the others are not asked about during an outage that still lasts.
        differing = self._differing([*canaries, *samples])
        if changed := [each for each in canaries if each in differing]:
            if self._lasting(changed) and self._have_changed(list(self._canaries.values())):
                raise self._error("it has changed its answers to some images, and stays with the new ones")
            differing = self._differing(samples)
        lasting = self._lasting(list(differing))
        for spell in self._spells:
            if lasting & set(spell.records) and self._was_no_chance(spell):
                raise self._error(
                    f"it gave one and the same answer to {spell.length:,} queries in a row, and now answers the same "
                    "queries differently"
                )
        # Canaries that all got one answer cannot show that this is no outage, so the spells stay under suspicion.
        kept = [] if len({each.answer.tobytes() for each in canaries}) > 1 else self._spells
        self._canaries = {key: each for key, each in self._canaries.items() if not each.has_differed}
        self.start_interval()
        self._spells = kept

    def start_interval(self) -> None:
        self._spell = Spell()
        self._spells = []
        self._frequencies.clear()
        self.nb_unconfirmed = 0

    def _follow_canaries(self, record: Record) -> None:
        key = _key(record.image)
        if key in self._canaries:
            self._canaries[key].note(record.answer)
        elif len(self._canaries) < _NB_FIRST or (
            len(self._canaries) < _NB_FIRST + _NB_OF_OTHER_CLASSES
            and sum(each.label == record.label for each in self._canaries.values()) < _ENOUGH_IMAGES
        ):
            if self._canaries and len(self._distances) < _NB_FIRST - 1:
                self._distances.append(distance(record, next(reversed(self._canaries.values()))))
                self._least_distance = _SAME_IMAGE * float(np.median(self._distances))
            self._canaries[key] = replace(record)

    def add_blends(self) -> None:
        """Another model may well agree on clean images, but hardly on those halfway between two classes."""
        if self._has_blends:
            return
        pairs = [(a, b) for a, b in combinations(self._canaries.values(), 2) if a.label != b.label]
        if pairs:
            self._has_blends = True
            batch = np.stack([(a.image + b.image) / 2 for a, b in pairs[:: math.ceil(len(pairs) / _NB_BLENDS)]])
            blends = [Record(batch, position, answer) for position, answer in enumerate(self._answers(batch))]
            self._differing(blends)
            self._canaries |= {_key(each.image): each for each in blends if not each.has_differed}

    def _next_canaries(self, count: int | None) -> list[Record]:
        """Those whose turn it is, with the classes in alternation. They go to the back of the queue."""
        seen: Counter[int] = Counter()
        ranks = {}
        for key, each in self._canaries.items():
            seen[each.label] += 1
            ranks[key] = seen[each.label], not each.has_differed
        keys = sorted(ranks, key=ranks.__getitem__)[:count]
        for key in keys:
            self._canaries[key] = self._canaries.pop(key)
        return [self._canaries[key] for key in keys]

    def _follow_spell(self, record: Record, call: int) -> None:
        answer = record.answer.tobytes()
        if answer != self._spell.answer:
            self._end_spell()
            self._spell.answer = answer
        self._spell.add(record, call, self._least_distance)

    def _end_spell(self) -> None:
        spell = self._spell
        self._spell = Spell()
        if len(spell.records) >= _SHORTEST_SPELL:
            frequency = (self._frequencies[spell.answer] + 1) / (self._frequencies.total() + 2)
            spell.surprise = -spell.length * math.log(frequency)
            self._spells = sorted([*self._spells, spell], key=lambda each: -each.surprise)[:_MOST_SPELLS]
        self._frequencies[spell.answer] += spell.length

    def _lasting(self, records: list[Record]) -> set[Record]:
        """Those that differ twice more. It spares most of the rounds that a random model would cost."""
        return set(self._differing(list(self._differing(records))))

    def _have_changed(self, records: list[Record]) -> bool:
        """Ask until the images go back to their known answers, or have kept to new ones beyond doubt."""
        new = self._differing(records)
        for rounds in range(1, _MOST_ROUNDS):
            if certain := [each for each in new if each.odds_after(rounds) >= _ODDS_FOR_ONE]:
                return self._count_changed_in_first_batch(certain) > 0
            if sum(each.odds_after(rounds) >= _ODDS_FOR_SEVERAL for each in new) >= _ENOUGH_IMAGES:
                break
            followed = sorted(new, key=lambda each: -each.times)[:_MOST_FOLLOWED]
            if len(followed) < _ENOUGH_IMAGES:
                followed = [each for each in followed if each.odds_after(_MOST_ROUNDS) >= _ODDS_FOR_ONE]
            if not followed:
                return False
            again = self._differing(followed)
            new = {each: answer for each, answer in again.items() if each.matches(new[each], answer)}
        return self._count_changed_in_first_batch(list(new)) >= _ENOUGH_IMAGES

    def _was_no_chance(self, spell: Spell) -> bool:
        """Ask until the spell's answer proves too rare for its images to have met by chance, or common enough."""
        records = spell.records
        hits = np.zeros(len(records))
        for rounds in range(1, _MOST_ROUNDS + 1):
            differing = self._differing(records)
            hits += [each not in differing for each in records]
            at_best = np.maximum(hits / rounds, 1 / _MOST_ROUNDS)
            if not differing or at_best.prod() > 1 / _ODDS_FOR_A_SPELL:
                return False
            # A batch may share one draw, so the spell may stand for no more draws than it had calls.
            has_lasted = rounds == _MOST_ROUNDS or math.comb(len(spell.calls) + rounds, rounds) >= _ODDS_FOR_ONE
            if has_lasted and ((hits + 1) / (rounds + 1)).prod() <= 1 / _ODDS_FOR_A_SPELL:
                return self._count_changed_in_first_batch(records) >= _ENOUGH_IMAGES
        return False

    def _count_changed_in_first_batch(self, records: list[Record]) -> int:
        batches = {id(each.batch): each.batch for each in records}
        answers = {key: self._answers(batch) for key, batch in batches.items()}
        return sum(not each.matches(each.answer, answers[id(each.batch)][each.position]) for each in records)

    def _differing(self, records: list[Record]) -> dict[Record, np.ndarray]:
        """Ask again, and return the answers that are not the known ones."""
        if not records:
            return {}
        answers = self._answers(np.stack([each.image for each in records]))
        return {each: answer for each, answer in zip(records, answers, strict=True) if not each.note(answer)}

    def _answers(self, x: np.ndarray) -> np.ndarray:
        self._nb_rounds += 1
        self._debt += self._cost_of(x)
        starts = range(0, len(x), self._batch_size)
        # A model that runs in this process must not use up the draws that a seed holds for the figure.
        with holding(_watches, None), seeded(0, "consistency", self._nb_rounds):
            return np.concatenate([_rows(self._predict(x[at : at + self._batch_size].copy())) for at in starts])

    def _cost_of(self, x: np.ndarray) -> np.ndarray:
        """Images and calls."""
        return np.array([len(x), math.ceil(len(x) / self._images_per_call)])

    @property
    def _images_per_call(self) -> int:
        return min(self._batch_size, getattr(self._estimator, "images_per_call", self._batch_size))

    def _error(self, seen: str) -> InconsistentModelError:
        return InconsistentModelError(
            f"{getattr(self._estimator, 'name', 'The model')} did not answer consistently: {seen}. It had an outage, "
            "or the model was changed, so no figure is given. Run this again once it is stable."
        )


def _rows(answered: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.array(answered, np.float32).reshape(len(answered), -1), neginf=-np.inf)


def _key(image: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(image).data)


_watches: ContextVar[dict[int, _Watch] | None] = ContextVar("art_vit_watches", default=None)


@contextmanager
def watching() -> Iterator[None]:
    """Raise `InconsistentModelError` if a black box that is asked inside the block does not answer consistently.

    Once the block has ended, all answers so far are confirmed, and what was made of them may be stored. Blocks may be
    nested, and the inner ones share what the outer one knows. It is a decorator too.
    """
    outer = _watches.get()
    watches = {} if outer is None else outer
    unconfirmed = {key for key, watch in watches.items() if watch.nb_unconfirmed}
    try:
        with holding(_watches, watches):
            yield
        for watch in watches.values():
            if watch.nb_unconfirmed:
                watch.check()
                if outer is not None:
                    watch.add_blends()
    except Exception:
        # Nothing is made of these answers, and a limit that was reached leaves no calls to confirm them.
        for key in watches.keys() - unconfirmed:
            watches[key].start_interval()
        raise


def confirm_models() -> None:
    """Check now that every black box that the block has asked is still the same, after others have done work on it."""
    for watch in (_watches.get() or {}).values():
        watch.check()


def answers_are_confirmed() -> bool:
    """Whether a check has followed the latest answer, so that all answers so far may be stored."""
    return not any(watch.nb_unconfirmed for watch in (_watches.get() or {}).values())


def watched(estimator: Classifier, predict: Predict, x: np.ndarray) -> np.ndarray:
    """`predict(x)`, which asks the black box `estimator`, under the watch of the enclosing `watching` block, if any."""
    watches = _watches.get()
    if watches is None:
        return predict(x)
    if id(estimator) not in watches:
        watches[id(estimator)] = _Watch(estimator)
    return watches[id(estimator)].ask(predict, x)
