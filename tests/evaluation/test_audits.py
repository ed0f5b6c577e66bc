import re

import numpy as np
import pytest
import torch
from art.defences.preprocessor.preprocessor import PreprocessorPyTorch
from art.estimators.classification import BlackBoxClassifier
from tiny import Linear, all_right, images, trained, wrap
from torch import nn

from art_vit import Ensemble, audit
from art_vit.attacks.adapters.stock import declaration_of
from art_vit.defences import AAA, PatchPermutation, SmallNoise
from art_vit.evaluation import Evaluation, attackers_of, paired_p_value
from art_vit.evaluation.attackers import without_defences
from art_vit.evaluation.faults import UNAWARE
from art_vit.evaluation.joining import Judged, worst_of
from art_vit.evaluation.worst_case import ThreatFigure
from art_vit.threats import THREAT_MODELS, Ball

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
    assert "sent 10 times" in str(result) and "public_weights" in str(result)


def test_choosing_and_scoring_use_separate_draws():
    # Where no attack can matter, the least of several on the same draws would fall far below the clean accuracy.
    rng = np.random.default_rng(0)
    coin = BlackBoxClassifier(lambda x: np.eye(2)[(rng.random(len(x)) < 0.3) * 1], (1, 4, 4), 2, clip_values=(0, 1))
    threat = audit(
        coin, images(150, (1, 4, 4)), np.zeros(150, int), eps=0.1, max_queries=8, threat_models=["queries"], **SMALL
    )["queries"]
    assert threat.worst_case.robust_accuracy == pytest.approx(0.7, abs=0.04)
    assert np.min(list(threat.selection.values()), axis=0).mean() / 10 < 0.64


def test_what_queries_break_counts_for_the_attacker_whose_gradients_are_hidden():
    class Quantiser(PreprocessorPyTorch):
        def forward(self, x, y=None):
            return (x * 64).round() / 64, y

    w = np.random.default_rng(0).normal(size=(1, 4, 4))
    model = wrap(nn.Sequential(Linear(w, 0.9), nn.Softmax(1)), (1, 4, 4), 2, defences=[Quantiser()])
    result = audit(
        model, images(20, (1, 4, 4), low=0.49, high=0.51), np.zeros(20, int), eps=0.12, max_queries=200, **SMALL
    )
    assert all("exactly zero on 16 of 16" in each.void[0] for each in result["white_box"].attacks.values())
    assert [each.worst_case.robust_accuracy for each in result.threat_models.values()] == [0] * 4
    assert list(result.threat_models) == ["labels", "queries", "public_weights", "white_box"]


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


W = np.random.default_rng(0).normal(size=(1, 4, 4)).astype(np.float32)
EVERY_THREAT = list(THREAT_MODELS)


class ThreeClasses(nn.Module):
    """Class 1 lies along `w`, and class 2 twice as far the other way."""

    def __init__(self, w, distance):
        super().__init__()
        self.linear, self.distance = Linear(w), distance

    def forward(self, x):
        zero, score = self.linear(x).unbind(1)
        return torch.stack([zero, score - self.distance, -score - 2 * self.distance], dim=1)


@pytest.mark.parametrize(
    ("norm", "eps", "dual", "targeted"),
    [
        (np.inf, 0.1, 1, True),
        (2, 0.4, 2, False),
        pytest.param(np.inf, 0.1, 1, False, marks=pytest.mark.slow),
        pytest.param(2, 0.4, 2, True, marks=pytest.mark.slow),
    ],
)
def test_every_threat_model_finds_the_known_answer(norm, eps, dual, targeted):
    best = eps * np.linalg.norm(W.ravel(), dual)
    model = wrap(ThreeClasses(W, 0.9 * best), (1, 4, 4), 3)
    # The first image can be fooled, the second can be brought to class 2, and the third can do neither.
    scores = np.array([0.4, -1.3, -0.45]) * best
    x = (0.5 + scores[:, None, None, None] * W / np.square(W).sum()).astype(np.float32)
    settings = {"targets": np.full(3, 2) if targeted else None, "surrogates": [model.with_defences(None)], "draws": 1}
    # About one random start in six lies behind the far boundary, where a short search with labels stays.
    settings |= SMALL | {"seed": 1}
    result = audit(
        model, x, np.zeros(3, int), eps=eps, norm=norm, max_queries=80, threat_models=EVERY_THREAT, **settings
    )
    for name in EVERY_THREAT:
        worst = result[name].worst_case
        assert worst.norm == norm and worst.records["valid"][1], name
        if targeted:
            assert worst.records["target_hit"].tolist() == [0, 1, 0], name
        else:
            assert worst.records["held"].tolist() == [0, 0, 1], name
    assert ("target hit" in str(result)) == targeted


def test_labels_break_a_random_black_box_that_rays_does_not():
    defended = wrap(Linear(W, 0.3), (1, 4, 4), 2, defences=SmallNoise(0.05), seed=0)
    labels_only = BlackBoxClassifier(lambda x: np.eye(2)[defended.predict(x).argmax(1)], (1, 4, 4), 2, (0, 1))
    x, y = images(12, (1, 4, 4), low=0.49, high=0.51), np.zeros(12, int)
    result = audit(labels_only, x, y, eps=0.1, max_queries=200, threat_models=["labels"], **SMALL)
    threat = result["labels"]
    assert threat.worst_case.robust_accuracy < 0.05 and threat.attacks["RayS"].robust_accuracy > 0.2
    assert re.search(r"LabelRegression .* probes leave the radius", str(result)) and "test against RayS" in str(result)
    with pytest.raises(ValueError, match="can only be queried"):
        audit(labels_only, x, y, eps=0.1, threat_models=["white-box"])


def test_each_attacker_keeps_to_its_threat_model():
    allowed = {"labels": {"labels"}, "queries": {"scores"}, "surrogate": {"scores"}, "public_weights": set()}
    defended, other = trained("mlp").with_defences(SmallNoise(0.1)), trained("mlp", 1)
    for name, reads in allowed.items():
        for attack in attackers_of(name, defended, eps=0.1, surrogates=[other]).values():
            if attack.estimator is defended:
                assert set(declaration_of(attack).needs) - {"surrogate"} == reads
            else:
                assert attack.estimator.is_deterministic
    assert {"BSR", "MEF", "PGD", "BalancedSAGA"} == set(attackers_of("public_weights", defended, eps=0.1))


def leaving(count, threat, name, kind=Evaluation, **more):
    records = {"label": np.arange(20) % 2, "clean_correct": np.ones(20), "held": (np.arange(20) < count) * 1}
    return Judged(threat, name, kind(records | more, Ball(0.1), 1), [])


@pytest.mark.parametrize(("by_queries", "is_void"), [(13, False), (5, True), (0, False)])
def test_a_figure_is_void_where_queries_clearly_beat_gradients_and_leave_some(by_queries, is_void):
    worst = worst_of("white_box", [leaving(15, "white_box", "PGD"), leaving(by_queries, "queries", "Square")])
    assert worst.robust_accuracy == by_queries / 20 and worst.winners == {"PGD": 5, "Square": 15 - by_queries}
    assert bool(worst.void) == is_void


@pytest.mark.parametrize(
    ("other", "is_void"),
    [
        (leaving(4, "white_box", "BPDA"), True),
        (leaving(4, "queries", "audit", kind=ThreatFigure), True),
        (leaving(12, "white_box", "audit", kind=ThreatFigure, target=np.zeros(20)), True),
        (leaving(12, "white_box", "audit", kind=ThreatFigure), False),
        (leaving(7, "queries", "Square"), True),
        (leaving(0, "queries", "Square"), False),
    ],
)
def test_a_void_attack_is_replaced_only_by_the_line_up_with_its_access_and_goal(other, is_void):
    misled = leaving(8, "white_box", "PGD")._replace(void=["Misled."])
    worst = worst_of("white_box", [misled, other])
    assert worst.robust_accuracy == min(0.4, other.value.robust_accuracy) and bool(worst.void) == is_void
    assert bool(worst_of("white_box", [misled._replace(is_required=True), other]).void) == other.value.held.any()


def test_an_attack_that_ignores_the_noise_is_replaced_by_any_that_does_not():
    unaware = leaving(8, "queries", "Square")._replace(void=[UNAWARE])
    assert worst_of("queries", [unaware]).void and not worst_of("queries", [unaware, leaving(9, "queries", "NES")]).void


def test_a_surrogate_of_another_size():
    target = wrap(Linear(W.repeat(2, 1).repeat(2, 2), 1.0), (1, 8, 8), 2)
    settings = {"threat_models": ["surrogate"], "surrogates": [wrap(Linear(W), (1, 4, 4), 2)], "max_queries": 10}
    threat = audit(target, images(2, (1, 8, 8), 0, 0.49, 0.51), np.zeros(2, int), eps=0.1, **settings, **SMALL)
    assert all(threat["surrogate"].attacks[name].robust_accuracy == 0 for name in ("PGD", "MEF", "GFCS"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"threat_models": ["surrogate"]}, "needs other models"),
        ({"surrogates": [wrap(Linear(W), (1, 4, 4), 2)], "threat_models": ["labels"]}, "Add it to `threat_models`"),
        ({"threat_models": ["label"]}, "Did you mean 'labels'"),
        ({"threat_models": "labels"}, "must be a list"),
        ({"norm": 1}, "no L1 version"),
        ({"targets": [1]}, "one label for each image"),
    ],
)
def test_bad_settings_are_refused_before_any_query(settings, message):
    model = wrap(Linear(W), (1, 4, 4), 2)
    model.model.plain.seen = 0
    with pytest.raises(ValueError, match=message):
        audit(model, images(2, (1, 4, 4)), np.zeros(2, int), eps=0.1, **settings)
    assert model.model.plain.seen == 0


def test_white_box_reaches_a_class_that_is_not_second_on_the_clean_image():
    """Class 1 is close but out of reach, and draws every untargeted loss away from class 3, which is in reach."""
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 4))
    slopes = torch.tensor([0.0, 0.5, 0.0, -200.0])
    model[1].weight.data, model[1].bias.data = slopes[:, None].repeat(1, 16) / 16, torch.tensor([0, -0.1, -30, -19.0])
    model[1].bias.data -= slopes / 2
    x, y = np.full((4, 1, 4, 4), 0.5, np.float32), np.zeros(4, int)
    result = audit(wrap(model, (1, 4, 4), 4), x, y, eps=0.1, threat_models=["white_box"], seed=0, verbose=False)
    assert result["white_box"].attacks["BalancedSAGA"].robust_accuracy == 1
    assert result["white_box"].worst_case.robust_accuracy == 0
