import numpy as np
import pytest
import torch
from tiny import Linear, all_right, images, trained, wrap

from art_vit import Ensemble, defences
from art_vit.attacks import FMN

SHAPE = (2, 5, 7)
W = np.random.default_rng(0).normal(size=SHAPE).astype(np.float32)
X, Y = images(4, SHAPE, low=0.45, high=0.55), np.zeros(4, int)
OFFSET = 2.0
MARGINS = OFFSET - ((X - 0.5) * W).sum((1, 2, 3))
norms = pytest.mark.parametrize(("norm", "dual"), [(np.inf, 1), (2, 2)])


def distances(x_adv, x, norm):
    return np.linalg.norm((x_adv - x).reshape(len(x), -1), norm, axis=1)


@norms
@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize(("span", "logit_scale"), [(1, 1), (255, 1e-3)])
def test_finds_the_distance_to_a_linear_boundary(norm, dual, targeted, span, logit_scale):
    model = Linear(W * logit_scale, OFFSET * logit_scale)
    estimator = wrap(model, SHAPE, 2, clip_values=(0, span), preprocessing=(0, span))
    x_adv = FMN(estimator, norm=norm, targeted=targeted, batch_size=3, verbose=False).generate(X * span, Y + targeted)
    assert distances(x_adv / span, X, norm) == pytest.approx(MARGINS / np.linalg.norm(W.ravel(), dual), rel=0.01)
    assert (estimator.predict(x_adv).argmax(1) == 1).all() and model.w.grad is None


@norms
def test_a_mask_leaves_the_best_of_the_free_pixels(norm, dual):
    mask = np.arange(7) < 4
    with torch.inference_mode():
        x_adv = FMN(wrap(Linear(W, OFFSET), SHAPE, 2), norm=norm, verbose=False).generate(X, Y, mask=mask)
    assert (x_adv == X)[..., ~mask].all()
    assert distances(x_adv, X, norm) == pytest.approx(MARGINS / np.linalg.norm((W * mask).ravel(), dual), rel=0.01)


@norms
@pytest.mark.parametrize("model", [Linear(W, 1e3), Linear(W * 0, 0), Linear(W, -1e3)], ids=["far", "flat", "wrong"])
def test_the_image_comes_back_where_nothing_is_found_or_needed(norm, dual, model):
    np.testing.assert_array_equal(FMN(wrap(model, SHAPE, 2), norm=norm, max_iter=5, verbose=False).generate(X, Y), X)


def test_keeps_to_the_range_of_each_channel():
    low, high = np.reshape([0.44, 0.0], (2, 1, 1)), np.reshape([0.56, 1.0], (2, 1, 1))
    estimator = wrap(Linear(W, OFFSET), SHAPE, 2, clip_values=(low, high))
    x_adv = FMN(estimator, max_iter=30, verbose=False).generate(X, Y)
    assert (x_adv >= low - 1e-7).all() and (x_adv <= high + 1e-7).all()
    assert (estimator.predict(x_adv).argmax(1) == 1).all()


def test_goes_on_past_a_rejection():
    strict = Ensemble([wrap(Linear(W, offset), SHAPE, 2) for offset in (OFFSET, 1.5 * OFFSET)], "consensus")
    assert (strict.predict_labels(FMN(strict, verbose=False).generate(X, Y)) == 1).all()


def test_averages_the_declared_draws_of_a_random_model():
    model, counts = Linear(W, OFFSET), []
    noisy = wrap(model, SHAPE, 2, defences=defences.SmallNoise(0.01))
    for max_iter in (2, 5):
        model.seen = 0
        FMN(noisy, max_iter=max_iter, nb_draws=3, verbose=False).generate(X, Y)
        counts.append(model.seen)
    assert counts[1] - counts[0] == len(X) * 3 * (5 - 2)


@norms
def test_crosses_the_boundary_where_many_pixels_are_saturated_and_stays_there_in_any_batch(norm, dual):
    model = trained("mlp")
    x, y = all_right([model], 16)
    x_adv = FMN(model, norm=norm, max_iter=30, verbose=False).generate(x, y)
    assert (model.predict(x_adv, batch_size=1).argmax(1) != y).all()


def test_a_lucky_draw_does_not_end_the_search():
    x = np.full((20, *SHAPE), 0.5, np.float32)
    noisy = wrap(Linear(W, 0.05), SHAPE, 2, defences=defences.SmallNoise(0.01), seed=0)
    assert 0.1 < (noisy.predict(np.repeat(x, 10, 0)).argmax(1) == 1).mean() < 0.4
    x_adv = FMN(noisy, max_iter=20, nb_draws=4, verbose=False).generate(x, np.zeros(20))
    assert (noisy.predict(np.repeat(x_adv, 10, 0)).argmax(1) == 1).mean() > 0.9
