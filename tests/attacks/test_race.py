"""The race, on models whose best example is known."""

import numpy as np
import pytest
import torch
from art.defences.postprocessor import HighConfidence
from scipy.optimize import linprog
from scipy.stats import norm as gaussian
from tiny import Linear, images, wrap
from torch import nn

from art_vit import Ensemble
from art_vit.attacks import Race
from art_vit.defences import SmallNoise

SHAPE = (3, 4, 4)
X = images(24, SHAPE, low=0.3, high=0.7)
W = np.random.default_rng(0).normal(size=(3, *SHAPE)).astype(np.float32)


def many_classes(nb_classes, scale=1.0):
    """A linear model on which some classes move faster than others, so the second class is often not the easiest."""
    rng = np.random.default_rng(1)
    weights = rng.normal(size=(nb_classes, 48)) * rng.uniform(0.7, 1.3, (nb_classes, 1))
    layer = nn.Linear(48, nb_classes)
    layer.weight.data = torch.tensor(scale * weights, dtype=torch.float32)
    layer.bias.data = -0.5 * layer.weight.data.sum(1)
    return wrap(nn.Sequential(nn.Flatten(), layer), SHAPE, nb_classes), weights


def race(model, eps, x, y, mask=None, **settings):
    return Race(model, eps, verbose=False, **settings).generate(x, y, mask=mask)


@pytest.mark.parametrize("nb_classes", [2, 10, 1000])
@pytest.mark.parametrize(("norm", "dual"), [(np.inf, 1), (2, 2)])
def test_fools_exactly_the_images_that_can_be_fooled(nb_classes, norm, dual):
    model, weights = many_classes(nb_classes)
    logits = model.predict(X)
    y = logits.argmax(1)
    slopes = np.linalg.norm(weights[y, None] - weights, dual, axis=2)
    with np.errstate(invalid="ignore"):
        radii = np.nanmin((logits.max(1, keepdims=True) - logits) / slopes, 1)
    eps = float(np.median(radii))
    x_adv = race(model, eps, X, y, norm=norm)
    np.testing.assert_array_equal(model.predict(x_adv).argmax(1) != y, radii < eps)
    assert np.linalg.norm((x_adv - X).reshape(24, -1), norm, axis=1).max() <= eps * 1.0001


def test_neither_the_batch_nor_the_scale_of_the_logits_changes_an_example():
    model = many_classes(10)[0]
    y = model.predict(X).argmax(1)
    expected = race(model, 0.01, X, y)
    alone = np.concatenate([race(model, 0.01, X[i : i + 1], y[i : i + 1]) for i in range(8)])
    np.testing.assert_allclose(alone, expected[:8], atol=1e-6)
    for scale in (2.0**-14, 2.0**14):
        np.testing.assert_allclose(race(many_classes(10, scale)[0], 0.01, X, y), expected, atol=1e-6)


def test_spends_one_gradient_on_an_easy_image_and_few_on_a_hopeless_one():
    for offset, most in (0.5, 1), (100.0, 10):
        attack = Race(wrap(Linear(W[0], offset), SHAPE, 2), 0.1, verbose=False)
        attack.generate(np.full((2, *SHAPE), 0.5, np.float32), np.zeros(2, int))
        assert attack.gradients == [most]


def test_follows_a_far_class_whose_slope_grows():
    """Class 1 is near but out of reach. Class 2 is far and starts flat, and wins only at the edge of the radius."""

    class Convex(nn.Module):
        def forward(self, x):
            along = (x - 0.5).flatten(1)[:, :6] / 0.1
            # Each pixel has a slope only once the one before it has moved.
            chain = along[:, 0] + (along[:, :-1].relu().cumprod(1) * along[:, 1:] * torch.arange(2, 7)).sum(1)
            return torch.stack([0 * chain, 0.01 * along[:, 0] - 0.1, chain - 12], 1)

    model = wrap(Convex(), SHAPE, 3)
    assert model.predict(race(model, 0.1, np.full((1, *SHAPE), 0.5, np.float32), [0])).argmax() == 2


def least_radius(rows, gaps):
    """The smallest L∞ change that closes all these linear gaps."""
    size = rows.shape[1]
    box = np.block([[np.eye(size), -np.ones((size, 1))], [-np.eye(size), -np.ones((size, 1))]])
    limits = np.concatenate([np.pad(-rows, ((0, 0), (0, 1))), box])
    return linprog(np.eye(size + 1)[-1], limits, np.pad(-gaps, (0, 2 * size)), bounds=(None, None)).fun


def test_reaches_a_target_at_nearly_the_least_radius():
    model, weights = many_classes(10)
    logits = model.predict(X[:1])[0]
    target = logits.argmin()
    others = np.arange(10) != target
    eps = 1.03 * least_radius(weights[target] - weights[others], logits[others] - logits[target])
    assert model.predict(race(model, eps, X[:1], [target], targeted=True)).argmax() == target


@pytest.mark.parametrize(
    ("rule", "needed", "fooled"),
    [("consensus", [0, 1, 2], 3), ("majority", [0, 1], 2), *(("random", range(n), n) for n in (1, 2, 3))],
)
def test_fools_the_members_that_the_rule_needs_at_nearly_the_least_radius(rule, needed, fooled):
    offsets = np.array([1.0, 2.0, 3.0])
    # The members' logits differ in scale by far more than their distances from the boundary do.
    members = [wrap(Linear(w * s, o * s), SHAPE, 2) for w, o, s in zip(W, offsets, (100, 1, 0.01), strict=True)]
    eps = 1.03 * least_radius(W.reshape(3, -1)[needed], offsets[needed])
    x_adv = race(Ensemble(members, rule), eps, np.full((1, *SHAPE), 0.5, np.float32), [0])
    assert sum(member.predict(x_adv).argmax() for member in members) == fooled


def test_one_sure_member_wins_a_tied_vote():
    members = [wrap(Linear(10 * W[0], 5.0), SHAPE, 2), wrap(Linear(W[1] / 1000, 1.0), SHAPE, 2)]
    ensemble = Ensemble(members, "majority")
    assert ensemble.predict_labels(race(ensemble, 0.05, np.full((1, *SHAPE), 0.5, np.float32), [0])) == 1


@pytest.mark.parametrize("deviations", [0.0, 2.0, 6.0])
def test_no_lucky_draw_ends_the_attack_on_a_random_model(deviations):
    spread = 0.05 * np.linalg.norm(W[0])
    plain = wrap(Linear(W[0], deviations * spread), SHAPE, 2)
    x = np.full((8, *SHAPE), 0.5, np.float32)
    x_adv = race(plain.with_defences(SmallNoise(0.05), seed=0), 0.03, x, np.zeros(8, int))
    best = gaussian.cdf(deviations - 0.03 * np.abs(W[0]).sum() / spread)
    assert gaussian.cdf(-plain.predict(x_adv)[:, 1] / spread).mean() == pytest.approx(best, abs=0.005)


def test_goes_on_past_a_rejection_and_obeys_a_mask():
    mask = np.arange(4) < 3
    eps = 8 / np.abs(W[0] * mask).sum()

    class Slow(Linear):
        """The logit is the score's cube, so that the boundary is crossed long before the model is sure."""

        def forward(self, x):
            return (super().forward(x) / 4).pow(3).softmax(1)

    model = wrap(Slow(W[0], 1.0), SHAPE, 2, postprocessing_defences=HighConfidence(0.9))
    x = np.full((1, *SHAPE), 0.5, np.float32)
    x_adv = race(model, eps, x, [0], mask)
    assert model.predict(x_adv)[0, 1] > 0.9
    np.testing.assert_array_equal(x_adv[..., 3], x[..., 3])


def test_a_success_in_half_precision_holds_in_float32():
    plain = many_classes(10)[0]
    half = wrap(plain.model.plain, SHAPE, 10, precision="bfloat16")
    y = plain.predict(X).argmax(1)
    fooled = [plain.predict(race(model, 0.01, X, y)).argmax(1) != y for model in (plain, half)]
    np.testing.assert_array_equal(*fooled)
