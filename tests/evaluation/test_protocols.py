"""Strengths, transfer and ensemble comparisons, on small trained models."""

import numpy as np
import pytest
from scipy import stats
from tiny import Linear, all_right, digits, trained, wrap

from art_vit import Ensemble
from art_vit.attacks import SAGA, Square, white_box
from art_vit.defences import PatchDrop, RandomResizePad, SmallNoise
from art_vit.defences.building import range_of
from art_vit.estimators.ensemble import at_size
from art_vit.evaluation import (
    Transfer,
    compare_defences,
    compare_ensemble_attacks,
    ensemble_outcome,
    search_saga_weights,
    strongest_setting,
    trade_off,
    transfer_matrix,
)
from art_vit.evaluation.ensembles import ensemble_attacks


def square(model):
    return Square(model, eps=0.15, max_queries=60, seed=0, verbose=False)


def test_the_strongest_noise_is_the_analytic_one():
    model, x = wrap(Linear(np.full((1, 2, 2), 0.5), 0.2), (1, 2, 2), 2), np.full((2000, 1, 2, 2), 0.5, np.float32)
    setting = strongest_setting(model, SmallNoise, x, np.zeros(2000, int), max_drop=0.1)
    assert setting.strength == pytest.approx(0.2 / stats.norm.ppf(0.9), rel=0.1) and setting.clean_accuracy.value >= 0.9


def test_defences_are_compared_at_equal_clean_accuracy():
    vit, clean = trained("vit"), digits()[2:]
    kinds = [PatchDrop, SmallNoise, RandomResizePad]
    settings = compare_defences(vit, kinds, square, *all_right([vit], 20), max_drop=0.05, clean=clean)
    for setting in settings:
        drop = setting.undefended_accuracy.value - setting.clean_accuracy.value
        assert setting.clean_accuracy.count == len(clean[0])
        assert drop == 0 if setting.strength is None else 0.02 < drop <= 0.05
    assert sorted(settings, key=lambda setting: -setting.result.robust_accuracy) == settings


def test_with_no_attack_named_defences_are_ranked_by_the_worst_case():
    model, images = trained("mlp"), all_right([trained("mlp")], 32)
    common = {"max_drop": 0.05, "clean": digits()[2:], "eps": 0.15}

    def plain_square(estimator):
        return Square(estimator, eps=0.15, max_queries=300, verbose=False)

    (named,) = compare_defences(model, [SmallNoise], plain_square, *images, **common)
    (worst,) = compare_defences(model, [SmallNoise], None, *images, max_queries=300, verbose=False, **common)
    assert named.result.void and not worst.result.void
    assert worst.result.robust_accuracy < named.result.robust_accuracy - 0.15


def test_trade_off_curve():
    model = trained("mlp")
    none, weak, strong = trade_off(
        model, SmallNoise, square, *all_right([model], 30), strengths=[0.05, 0.6], clean=digits()[2:]
    )
    assert none.clean_accuracy.value == np.mean(model.predict(digits()[2]).argmax(1) == digits()[3])
    assert strong.clean_accuracy.value < weak.clean_accuracy.value - 0.2
    assert weak.result.robust_accuracy > none.result.robust_accuracy
    assert range_of(RandomResizePad).spread(5, 224)[::4] == [218, 160] and range_of(PatchDrop).spread(5, 224)[::4] == [
        0.01,
        0.1,
    ]


def test_transfer_follows_equation_3(monkeypatch):
    models = {"vit": trained("vit"), "mlp": trained("mlp"), "large": at_size(trained("cnn"), (1, 12, 12))}
    x, y = (values[:80] for values in digits()[2:])
    crafted = []
    monkeypatch.setattr(
        "art_vit.evaluation.transfer.white_box", lambda *a, **k: crafted.append(a[0]) or white_box(*a, **k)
    )
    copy = trained("mlp", 1)
    result = transfer_matrix(
        models, x, y, eps=0.1, copies={"mlp": copy}, attacks=["FGSM", "MIM"], draws=1, verbose=False
    )
    assert len(crafted) == 6 and result.families == ["ViT", "other", "other"]
    for source, name, target in ("vit", "mlp", models["mlp"]), ("mlp", "vit", models["vit"]), ("mlp", "mlp", copy):
        both = (models[source].predict(x).argmax(1) == y) & (target.predict(x).argmax(1) == y)
        examples = [
            white_box(a, models[source], 0.1, verbose=False).generate(x[both], y[both]) for a in ("FGSM", "MIM")
        ]
        cell = result.cell(source, name)[0]
        assert cell.count == both.sum() < 80
        assert cell.value == pytest.approx(max(np.mean(target.predict(e).argmax(1) != y[both]) for e in examples))
    assert result.matrix[0, 0] > result.matrix[0, 1]


def test_the_recommendation_shares_least_among_the_accurate():
    rates = np.array([[1, 0.6, 0.3, 0.1], [0.8, 1, 0.2, 0.1], [0.3, 0.6, 1, 0.3], [0.1, 0.2, 0.1, 1]])
    fooled = (np.arange(10) < rates[:, :, None, None] * 10 - 0.5) * 1.0
    correct = np.array([[0.9], [0.9], [0.9], [0.5]]).repeat(10, 1)
    transfer = Transfer(
        list("abcd"), ["ViT", "ViT", "CNN", "CNN"], ["PGD"], correct, np.ones((4, 4, 10), bool), fooled, []
    )
    assert transfer.recommend_ensemble().members == ("a", "d")
    assert transfer.recommend_ensemble(min_clean_accuracy=0.8).members == ("a", "c")
    assert transfer.by_family()["ViT", "ViT"] == pytest.approx(0.7)
    with pytest.raises(ValueError, match=r"best reaches 90\.0%"):
        transfer.recommend_ensemble(min_clean_accuracy=0.95)
    transfer.correct[:] = 1
    with pytest.raises(ValueError, match="as `clean_accuracy`"):
        transfer.recommend_ensemble(min_clean_accuracy=0.8)
    assert transfer.recommend_ensemble(2, 0.8, {"a": 0.9, "b": 0.9, "c": 0.9, "d": 0.5}).members == ("a", "c")


def test_outcomes_follow_the_members_answers():
    members = [trained(name) for name in ("vit", "cnn", "mlp")]
    x, y = all_right(members, 60)
    x_adv = SAGA(Ensemble(members), 0.12, 3, verbose=False).generate(x, y)
    answers, outcome = (
        np.array([m.predict(x_adv).argmax(1) for m in members]),
        ensemble_outcome(Ensemble(members), x_adv, y),
    )
    np.testing.assert_allclose(outcome.random, (answers != y).mean(0))
    np.testing.assert_array_equal(outcome.all_members, (answers != y).all(0))
    np.testing.assert_array_equal(outcome.consensus, (answers == answers[0]).all(0) & (answers[0] != y))
    np.testing.assert_array_equal(outcome.majority, Ensemble(members, "majority").predict(x_adv).argmax(1) != y)
    assert 0 < outcome.consensus.mean() < outcome.majority.mean()


def test_the_weight_search_undoes_a_difference_of_scale():
    rng, shape = np.random.default_rng(0), (1, 8, 8)
    w = rng.normal(size=(2, *shape)) * np.array([0.1, 0.001]).reshape(2, 1, 1, 1)
    ensemble = Ensemble([wrap(Linear(v, 0.03 * np.abs(v).sum()), shape, 2) for v in w])
    x = rng.uniform(0.4, 0.6, (60, *shape)).astype(np.float32)
    weights = search_saga_weights(ensemble, x, np.zeros(60, int), eps=0.05, max_iter=1)
    assert 30 <= weights[1] / weights[0] <= 320


def test_ensemble_attacks_cost_the_same():
    ensemble = Ensemble([trained("vit"), trained("mlp")])
    x, y = all_right(ensemble.members, 40)
    for name, attack in ensemble_attacks(ensemble, 0.1, nb_gradients=4).items():
        attack.generate(x[:2], y[:2])
        assert (attack.max_iter if name.startswith("Single") else sum(attack.gradients)) == 8
    outcomes = compare_ensemble_attacks(
        ensemble, x[10:], y[10:], eps=0.1, held_out=(x[:10], y[:10]), nb_gradients=6, seed=0, verbose=False
    )
    both = {name: outcome.all_members.mean() for name, outcome in outcomes.items()}
    assert both["BalancedSAGA"] == max(both.values()) > both["Single PGD on member 0"]
