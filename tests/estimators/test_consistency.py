"""An outage or a redeployment is refused, a healthy model never is, and the watch costs a few per cent."""

import numpy as np
import pytest
import torch
from art.attacks.evasion import HopSkipJump
from art.estimators.classification import BlackBoxClassifier

from art_vit import RemoteClassifier, assess, audit, evaluate
from art_vit.attacks import RayS
from art_vit.estimators import consistency
from art_vit.estimators.consistency import InconsistentModelError, answers_are_confirmed, watching
from art_vit.estimators.inputs import REJECTED
from art_vit.estimators.meter import LimitReachedError, Meter
from art_vit.estimators.scores import AsLogits, goal_reached, margins, top_classes
from art_vit.estimators.views import Answers

SHAPE = (1, 4, 4)
X = np.random.default_rng(0).random((32, *SHAPE), np.float32)
NB_QUERIES = 5 * 32 + 60 * 32 + 5 * 32


class Model:
    """A linear model, which `other` stands in for on the answers whose numbers are in `spell`."""

    def __init__(self, nb_classes=5, noise=0.0, scores=False, spell=(), other="constant", shares_draws=False, seed=0):
        weights = np.random.default_rng(1).normal(size=(2, 16, nb_classes))
        self.weights, self.other_weights = weights[0], weights[0] + 0.5 * weights[1]
        self.noise, self.scores, self.spell, self.other = noise, scores, spell, other
        self.shares_draws, self.random, self.seen, self.calls = shares_draws, np.random.default_rng(seed), 0, 0
        self.estimator = BlackBoxClassifier(self, SHAPE, nb_classes, clip_values=(0, 1))

    def __call__(self, x):
        x = x.reshape(len(x), -1) - 0.5 + self.random.normal(0, self.noise, (1 if self.shares_draws else len(x), 16))
        logits = x @ self.weights
        stand_in = x @ self.other_weights if self.other == "model" else np.eye(logits.shape[1])[[0] * len(x)]
        is_out = np.array([number in self.spell for number in range(self.seen, self.seen + len(x))])
        self.seen, self.calls = self.seen + len(x), self.calls + 1
        logits = np.where(is_out[:, None], stand_in, logits)
        return logits if self.scores else np.eye(logits.shape[1])[logits.argmax(1)]


def measure(estimator, nb_steps=60, x=X):
    """Asks as a figure does: the clean images, an attack's queries, and its examples."""
    answers, random = Answers(estimator), np.random.default_rng(0)
    with watching():
        answers.drawn_labels(x, 5, 32)
        for _ in range(nb_steps):
            x_adv = (x + random.uniform(-0.2, 0.2, x.shape)).clip(0, 1).astype(np.float32)
            answers.labels(x_adv, 32)
        answers.drawn_labels(x_adv, 5, 32)


SPELLS = {
    "from the start": range(1300),
    "on the clean images": range(40, 100),
    "short": range(900, 925),
    "long": range(700, 2000),
    "for good": range(1500, 10**9),
    "on the verdict, ending during the last check": range(NB_QUERIES - 160, NB_QUERIES + 170),
    "on the last answers": range(NB_QUERIES, 10**9),
}


@pytest.mark.parametrize("spell", SPELLS)
@pytest.mark.parametrize("kind", [{"nb_classes": 2}, {"scores": True}, {"noise": 0.02}])
def test_an_outage_is_refused(spell, kind):
    with pytest.raises(InconsistentModelError, match="outage"):
        measure(Model(spell=SPELLS[spell], **kind).estimator)


@pytest.mark.parametrize(
    ("start", "kind"),
    [(100, {}), (100, {"scores": True}), (1000, {}), (1000, {"noise": 0.02}), (NB_QUERIES, {"noise": 0.02})],
)
def test_a_redeployment_is_refused(start, kind):
    with pytest.raises(InconsistentModelError, match="changed"):
        measure(Model(spell=range(start, 10**9), other="model", **kind).estimator)


@pytest.mark.parametrize("kind", [{"nb_classes": 2}, {"scores": True}])
@pytest.mark.parametrize(("noise", "shares_draws"), [(0, False), (0.02, True), (0.5, False), (0.5, True)])
def test_a_healthy_model_passes_at_a_few_per_cent(noise, kind, shares_draws):
    model = Model(noise=noise, shares_draws=shares_draws, **kind)
    with (meter := Meter()).running():
        measure(model.estimator, 290)
    assert meter.passes == model.seen and 300 * 32 < model.seen < 300 * 32 * 1.07
    assert model.calls < 300 * 1.15


def served(model):
    def endpoint(batch):
        return model(batch.transpose(0, 3, 1, 2) / 255).argmax(1).tolist()

    return RemoteClassifier(endpoint, SHAPE, nb_classes=5, max_batch=32)


Y = Model()(X).argmax(1)
SETTINGS = {"eps": 0.1, "max_queries": 60, "verbose": False}
FIGURES = {
    "evaluate": lambda model: evaluate(model, RayS(model, max_queries=60, verbose=False), X, Y, eps=0.1),
    "a stock attack": lambda model: evaluate(
        model, HopSkipJump(model, norm="inf", max_iter=2, max_eval=20, init_eval=20, verbose=False), X, Y, eps=0.1
    ),
    "audit": lambda model: audit(model, X, Y, **SETTINGS),
}


@pytest.mark.parametrize("figure", FIGURES)
def test_no_figure_is_made_through_an_outage(figure):
    with pytest.raises(InconsistentModelError):
        FIGURES[figure](served(Model(spell=range(600, 1400))))


@pytest.mark.parametrize(("stop", "error"), [(10**9, InconsistentModelError), (700, KeyboardInterrupt)])
def test_nothing_from_an_outage_is_replayed(tmp_path, stop, error):
    """Ctrl-C ends the first start during the outage, before any check has seen it."""
    model = Model(spell=range(600, 10**9))

    def stopping(x):
        if model.seen > stop:
            raise KeyboardInterrupt
        return model(x)

    with pytest.raises(error):
        assess(served(stopping), X, Y, out=tmp_path, **SETTINGS)
    resumed = assess(served(Model()), X, Y, out=tmp_path, **SETTINGS)["labels"]
    np.testing.assert_array_equal(resumed.held, assess(served(Model()), X, Y, **SETTINGS)["labels"].held)


def test_answers_that_depend_on_the_batch_are_no_change():
    def predict(x):
        return np.eye(3)[(x.mean((1, 2, 3)) > 0.5 + 0.05 * (len(x) < 32)).astype(int)]

    measure(BlackBoxClassifier(predict, SHAPE, 3))


def test_an_endpoint_counts_the_watchs_calls():
    seen = []

    def endpoint(image):
        seen.append(image)
        return int(np.mean(image) > 127)

    model = RemoteClassifier(endpoint, SHAPE, nb_classes=2)
    with watching():
        Answers(model).labels(X, 32)
        assert not answers_are_confirmed() and model.calls == 32
    assert 32 < model.calls == len(seen) <= 64


@pytest.mark.parametrize("declined", [0, np.nan])
@pytest.mark.parametrize("rows", [[[1, 0], [0, 1]], [[0.7, 0.2, 0.1], [0.1, 0.8, 0.1]], [[3, -1, 0], [-2, 5, 1]]])
def test_a_row_of_zeros_or_of_nan_is_a_rejection(rows, declined):
    table = np.array([*rows, [declined] * len(rows[0])], np.float32)
    model = BlackBoxClassifier(lambda x: table[x[:, 0, 0, 0].astype(int)], SHAPE, len(rows[0]))
    x = np.arange(3, dtype=np.float32).reshape(3, 1, 1, 1) + np.zeros(SHAPE, np.float32)
    assert Answers(model).labels(x, 2).tolist() == [0, 1, REJECTED]
    assert Answers(model).labels(x[2:], 1).tolist() == [REJECTED]
    logits, labels = AsLogits()(Answers(model)(torch.from_numpy(x))), torch.ones(3, dtype=torch.int64)
    assert goal_reached(top_classes(logits), labels, False, None).tolist() == [True, False, False]
    wrong, right, rejected = margins(logits, labels)
    assert wrong < 0 < right <= rejected


def test_a_single_score_of_zero_is_the_first_class():
    model = BlackBoxClassifier(lambda x: (x[:, 0, 0, :1] > 0.5).astype(np.float32), SHAPE, 2)
    np.testing.assert_array_equal(Answers(model).labels(X, 1), X[:, 0, 0, 0] > 0.5)


def test_a_limit_that_cuts_off_a_check_leaves_nothing_for_the_outer_block_to_confirm():
    model = Model()
    with watching(), Meter(len(X)).running(), pytest.raises(LimitReachedError), watching():
        Answers(model.estimator).labels(X, 32)
    assert model.seen == len(X)


def test_a_spell_holds_no_large_batches_and_its_outage_is_still_refused(monkeypatch):
    monkeypatch.setattr(consistency, "_MOST_BATCH_BYTES", X.nbytes - 1)
    with watching():
        Answers(Model(spell=range(10**9)).estimator).labels(X, 32)
        (watch,) = consistency._watches.get().values()
        assert {len(record.batch) for record in watch._spell.records} == {1}
    with pytest.raises(InconsistentModelError, match="outage"):
        measure(Model(spell=SPELLS["short"]).estimator)
