import numpy as np
import pytest
import torch
from art.attacks import EvasionAttack
from art.attacks.evasion import FastGradientMethod, ProjectedGradientDescent
from scipy import stats
from tiny import Linear, all_right, trained, wrap
from torch import nn

from art_vit import Ensemble, evaluate
from art_vit.attacks import BalancedSAGA, HopSkipJump, Square
from art_vit.defences import SmallNoise
from art_vit.evaluation import Constraint, EvaluationWarning, judge, paired_p_value
from art_vit.evaluation.intervals import share, survives_repeats
from art_vit.threats import Ball

SHAPE = (1, 2, 2)


def flat(*values):
    return np.array(values, np.float32).reshape(-1, 1, 1, 1) * np.ones(SHAPE, np.float32)


def threshold(at=0.5, **settings):
    """Class 1 where the mean pixel is above `at`."""
    return wrap(Linear(np.full(SHAPE, 0.25), at - 0.5), SHAPE, 2, **settings)


class Returns(EvasionAttack):
    _estimator_requirements = ()

    def __init__(self, estimator, x_adv, eps):
        super().__init__(estimator=estimator)
        self.x_adv, self.eps = x_adv, eps

    def generate(self, x, y=None):
        x[:] = 0
        return self.x_adv


def test_an_example_outside_the_radius_or_the_range_is_projected_and_counted():
    x, x_adv = flat(0.45, 0.45, 0.45, 0.3, 0.55, 0.05), flat(0.55, 0.56, np.nan, 0.4, 0.45, -0.01)
    with pytest.warns(EvaluationWarning, match="3 of 6 examples lay outside"):
        result = evaluate(threshold(), Returns(threshold(), x_adv, 0.1), x, [0] * 6)
    assert result.records["valid"].tolist() == [True, False, False, True, True, False]
    assert result.held.tolist() == [0, 0, 1, 1, 0, 1] and result.nb_projected == 3 and "NaN" in result.void[0]
    assert (result.clean_accuracy, result.robust_accuracy, result.robust_accuracy_if_correct) == (5 / 6, 3 / 6, 3 / 5)
    assert result.robust_accuracy_attacker_view is None and x.all()
    assert [value.count for value in result.shares.values()] == [6, 6, 5, 6] and "of all images" in str(result)


def test_fresh_draws_match_the_normal_distribution():
    # The mean of four pixels has half their σ, so the example sits one σ inside the boundary.
    noisy, x = threshold(defences=[SmallNoise(0.1)]), flat(*[0.3] * 1000)
    result = judge(noisy, x, x + 0.15, np.zeros(1000, int), eps=0.15, draws=5, seed=0)
    p = stats.norm.cdf(1)
    assert result.robust_accuracy == pytest.approx(p, abs=0.02)
    assert result.robust_accuracy_all_draws == pytest.approx(p**5, abs=0.04)
    assert result.under_persistence(3).value == pytest.approx(p**3, abs=0.04)


def test_verdicts_are_taken_in_float32():
    x, x_adv = flat(0.4), flat(0.5005)
    half = threshold(precision="bfloat16")
    assert half.predict(x_adv).argmax() == 0
    assert judge(half, x, x_adv, [0], eps=0.2).robust_accuracy == 0


def test_a_rejection_is_wrong_when_clean_and_a_failed_attack_when_adversarial():
    strict = Ensemble([threshold(0.4), threshold(0.6)], "consensus")
    result = judge(strict, flat(0.5, 0.35, 0.35), flat(0.55, 0.5, 0.65), [0, 0, 0], eps=0.3)
    assert result.records["clean_correct"].tolist() == [0, 10, 10] and result.held.tolist() == [0, 1, 0]


def test_a_png_is_judged_as_saved():
    x, model = flat(127 / 255, 100 / 255), threshold(127.2 / 255)
    exact, saved = (
        judge(model, x, x + flat(0.4, 0.7) / 255, [0, 0], eps=0.8 / 255, as_png=png) for png in (False, True)
    )
    assert (exact.robust_accuracy, saved.robust_accuracy) == (0.5, 1) and saved.records["valid"].all()
    np.testing.assert_allclose(saved.x_adv, x, atol=1e-7)


def test_one_seed_repeats_stock_attacks_and_restores_the_generators():
    model = trained("mlp").with_defences(SmallNoise(0.1))
    x, y = all_right([trained("mlp")], 10)
    state = torch.get_rng_state()
    attack = ProjectedGradientDescent(model, eps=0.1, eps_step=0.02, max_iter=2, num_random_init=1, verbose=False)
    first, again, other = (evaluate(model, attack, x, y, seed=seed) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first.x_adv, again.x_adv)
    np.testing.assert_array_equal(first.held, again.held)
    assert not np.array_equal(first.x_adv, other.x_adv) and torch.equal(state, torch.get_rng_state())


def test_targets_are_kept_apart_from_labels():
    model, (x, y) = trained("mlp"), all_right([trained("mlp")], 20)
    attack = ProjectedGradientDescent(model, eps=0.3, eps_step=0.05, max_iter=10, targeted=True, verbose=False)
    result = evaluate(model, attack, x, y, targets=(y + 1) % 10)
    assert (
        result.shares["target_hit_rate"].value == np.mean(model.predict(result.x_adv).argmax(1) == (y + 1) % 10) > 0.5
    )
    with pytest.raises(ValueError, match="Pass `targets`"):
        evaluate(model, attack, x, y)


def test_the_radius_must_be_known():
    model = threshold()
    for attack, settings in (HopSkipJump(model), {}), (Square(model), {"norm": 2}):
        with pytest.raises(ValueError, match="no radius of its own"):
            evaluate(model, attack, flat(0.4), [0], **settings)
    result = evaluate(
        model, HopSkipJump(model, max_queries=400, seed=0, verbose=False), flat(0.45, 0.3), [0, 0], eps=0.2
    )
    assert result.norm == 2 and result.held.tolist() == [0, 1] and result.robust_accuracy_attacker_view == 0.5


def test_no_images_and_wrong_labels():
    model = trained("mlp")
    x, y = all_right([model], 30)
    assert np.isnan(evaluate(model, FastGradientMethod(model), x[:0], y[:0]).robust_accuracy)
    with pytest.warns(EvaluationWarning, match="near chance"):
        assert evaluate(model, FastGradientMethod(model), x, (y + 1) % 10).robust_accuracy == 0


def test_a_users_random_module_gets_every_draw():
    class Coin(nn.Module):
        def forward(self, x):
            return torch.rand(len(x), 2)

    assert (
        0.3 < judge(wrap(Coin(), SHAPE, 2), flat(0.5), flat(0.5), [0], eps=0, draws=100, seed=0).robust_accuracy < 0.7
    )


@pytest.mark.parametrize("hits", [0, 7, 32])
def test_the_interval_is_clopper_and_pearsons(hits):
    found, expected = share(np.arange(32) < hits), stats.binomtest(hits, 32).proportion_ci(0.96, method="exact")
    assert (found.low, found.high) == pytest.approx((expected.low, expected.high), abs=1e-9)


def test_paired_tests_and_persistence():
    assert paired_p_value([1] * 6 + [0] * 9, [0] * 15) == pytest.approx(2 / 2**6)
    assert paired_p_value([0.1, 0.2, 0.3, 0.4, 0.5], [0] * 5) == pytest.approx(2 / 2**5)
    assert paired_p_value([0.3, 1], [0.3, 1]) == 1 and paired_p_value([0.3, 1], [0.2, 1]) == 1
    held = np.arange(11)
    assert stats.binom.pmf(held, 10, 0.8) @ survives_repeats(held, 10, 4) == pytest.approx(0.8**4)


def test_an_attack_that_stops_at_a_rejection_is_warned_of():
    strict, x, y = Ensemble([threshold(0.4), threshold(0.6)], "consensus"), flat(0.3), np.zeros(1, int)
    with pytest.warns(EvaluationWarning, match="void.*rejects the image") as warned:
        evaluate(strict, FastGradientMethod(strict, eps=0.2), x, y)
    assert warned[0].filename == __file__
    assert not evaluate(strict, BalancedSAGA(strict, 0.2, verbose=False), x, y).warnings


def test_a_target_can_be_hit_from_an_image_that_was_wrong_at_first():
    model = trained("mlp")
    x, y = all_right([model], 60)
    result = judge(model, x[y == 0][:1], x[y == 4][:1], np.array([7]), eps=1, targets=np.array([4]))
    assert (result.shares["target_hit_rate"].value, result.robust_accuracy) == (1, 0)


@pytest.mark.parametrize(("norm", "eps"), [(np.inf, 0.001), (np.inf, 0.02), (2, 0.001), (2, 0.05), (2, 0.5)])
def test_rounding_to_8_bits_keeps_to_the_radius_of_images_between_the_levels(norm, eps):
    random = np.random.default_rng(0)
    x = random.uniform(0.2, 0.8, (20, 3, 8, 8)).astype(np.float32)
    change = random.choice([-1, 1], x.shape) * eps / x[0].size ** (1 / norm)
    rounded = Constraint(Ball(eps, norm), 0.0, 1.0).round_to_8_bits(x, (x + change).astype(np.float32))
    distances = np.linalg.norm((rounded - x).reshape(20, -1), norm, axis=1)
    assert distances.max() <= eps + 1e-6 and (eps < 0.01 or distances.min() > eps / 2)
    assert (np.isclose(rounded * 255, (rounded * 255).round(), atol=1e-3) | (rounded == x)).all()
