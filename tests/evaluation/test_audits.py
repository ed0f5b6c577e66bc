import numpy as np
import pytest
from art.defences.preprocessor.preprocessor import PreprocessorPyTorch
from art.estimators.classification import BlackBoxClassifier
from tiny import Linear, all_right, images, trained, wrap
from torch import nn

from art_vit import Ensemble, audit
from art_vit.defences import AAA, PatchPermutation, SmallNoise
from art_vit.evaluation import paired_p_value
from art_vit.evaluation.audits import without_defences

SMALL = {"max_iter": 5, "nb_gradients": 3, "seed": 0, "verbose": False}


def test_aware_attackers_leave_less_than_plain_square():
    defended = trained("mlp").with_defences(SmallNoise(0.1))
    result = audit(defended, *all_right([trained("mlp")], 40), eps=0.15, max_queries=600, **SMALL)
    queries = result["queries"]
    best, plain = queries.attacks[queries.strongest], queries.attacks["Square"]
    assert best.robust_accuracy < plain.robust_accuracy - 0.15 and paired_p_value(best.held, plain.held) < 0.01
    assert all(attack.records["queries"].max() <= 600 for attack in queries.attacks.values())
    for threat in result.threat_models.values():
        assert threat.worst_case.robust_accuracy <= threat.attacks[threat.strongest].robust_accuracy + 0.04
        assert threat.worst_case.robust_accuracy < plain.robust_accuracy
    assert "vary between passes" in str(result) and "public_weights" in str(result)


def test_choosing_and_scoring_use_separate_draws():
    # Where no attack can matter, the least of six on the same draws would fall far below the clean accuracy.
    rng = np.random.default_rng(0)
    coin = BlackBoxClassifier(lambda x: np.eye(2)[(rng.random(len(x)) < 0.3) * 1], (1, 4, 4), 2, clip_values=(0, 1))
    threat = audit(
        coin, images(150, (1, 4, 4)), np.zeros(150, int), eps=0.1, max_queries=8, threat_models=["queries"], **SMALL
    )["queries"]
    assert threat.worst_case.robust_accuracy == pytest.approx(0.7, abs=0.04)
    assert np.min(list(threat.selection.values()), axis=0).mean() / 10 < 0.6


def test_sanity_checks():
    class Quantiser(PreprocessorPyTorch):
        def forward(self, x, y=None):
            return (x * 64).round() / 64, y

    w = np.random.default_rng(0).normal(size=(1, 4, 4))
    model = wrap(nn.Sequential(Linear(w, 0.9), nn.Softmax(1)), (1, 4, 4), 2, defences=[Quantiser()])
    result = audit(
        model, images(20, (1, 4, 4), low=0.49, high=0.51), np.zeros(20, int), eps=0.12, max_queries=200, **SMALL
    )
    text = " ".join(result.warnings)
    for phrase in ("returns probabilities", "exactly zero on 16 of 16", "too few classes", "The gradients mislead"):
        assert phrase in text
    assert "vary" not in text and result["public_weights"].worst_case.robust_accuracy == 0


def test_the_audit_undoes_aaa():
    defended = trained("mlp").with_defences(AAA())
    threat = audit(
        defended, *all_right([defended], 20), eps=0.15, max_queries=200, threat_models=["queries"], draws=1, **SMALL
    )["queries"]
    assert threat.worst_case.robust_accuracy < threat.attacks["Square"].robust_accuracy - 0.3


def test_the_public_weights_have_no_defence():
    defended = trained("vit").with_defences([PatchPermutation(0.3), SmallNoise(0.1), AAA()])
    x = all_right([trained("vit")], 4)[0]
    for estimator in (defended, Ensemble([defended])):
        np.testing.assert_array_equal(without_defences(estimator).predict(x), trained("vit").predict(x))
