from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from tiny import Linear, images, wrap
from torch import nn

from art_vit import defences, evaluate
from art_vit.attacks import FMN, HopSkipJump, Square, white_box
from art_vit.evaluation import EvaluationWarning, accuracy_by_queries, accuracy_by_radius
from art_vit.reports import plot_accuracy_by_queries, plot_accuracy_by_radius
from art_vit.threats import Ball

pytestmark = pytest.mark.filterwarnings("ignore::art_vit.evaluation.EvaluationWarning")

SHAPE, OFFSET = (2, 5, 7), 1.0
W = np.random.default_rng(0).normal(size=SHAPE).astype(np.float32)
X, Y = images(40, SHAPE, low=0.35, high=0.65), np.zeros(40, int)
MARGINS = OFFSET - ((X - 0.5) * W).sum((1, 2, 3))
RADII = np.array([0, 0.005, 0.01, 0.02, 0.03, 0.06])


def linear(sigma=0):
    return wrap(Linear(W, OFFSET), SHAPE, 2, defences=defences.SmallNoise(sigma) if sigma else None, seed=0)


def fmn(model, **settings):
    return FMN(model, max_iter=30, batch_size=40, verbose=False, **settings)


@pytest.mark.parametrize(("norm", "dual", "radii"), [(np.inf, 1, RADII), (2, 2, 7 * RADII)])
def test_one_run_gives_the_exact_curve_of_a_linear_model(norm, dual, radii):
    model, runs = linear(), []
    attack = fmn(model, norm=norm)
    attack.generate = lambda *arguments, generate=attack.generate: runs.append(1) or generate(*arguments)
    results = accuracy_by_radius(model, attack, X, Y, radii=radii[::-1])
    assert len(runs) == 1 and [result.eps for result in results] == radii.tolist()
    for result in results:
        np.testing.assert_array_equal(result.held, result.eps * np.linalg.norm(W.ravel(), dual) < MARGINS)
        assert not result.void


def test_a_random_models_curve_is_that_of_the_best_attack_on_fresh_draws():
    model = linear(0.06)
    results = accuracy_by_radius(model, fmn(model), X, Y, radii=RADII, draws=20, seed=0)
    best = [stats.norm.cdf((MARGINS - eps * np.abs(W).sum()) / (0.06 * np.linalg.norm(W))).mean() for eps in RADII]
    assert [result.robust_accuracy for result in results] == pytest.approx(best, abs=0.04)


def test_targets_and_a_mask():
    model, mask = linear(), np.arange(7) < 4
    results = accuracy_by_radius(model, fmn(model, targeted=True), X, Y, radii=RADII, targets=Y + 1, mask=mask)
    expected = [(eps * np.abs(W * mask).sum() > MARGINS).mean() for eps in RADII]
    line = plot_accuracy_by_radius({"a": results}, measure="target_hit_rate").axes[0].lines[0]
    assert line.get_ydata() == pytest.approx(expected) and line.get_xdata() == pytest.approx(RADII)


def test_hidden_gradients_void_the_curve_and_it_is_not_drawn():
    class Rounded(nn.Module):
        def forward(self, x):
            return (x * 255).round() / 255

    model = wrap(nn.Sequential(Rounded(), Linear(W, OFFSET)), SHAPE, 2)
    with pytest.warns(EvaluationWarning, match="void"):
        results = accuracy_by_radius(model, fmn(model), X, Y, radii=[0.03, 0.06])
    figure = plot_accuracy_by_radius({"rounded": results})
    assert not len(figure.axes[0].lines[0].get_xdata()) and figure.legends[0].texts[0].get_text() == "rounded (2 void)"


@pytest.mark.parametrize("radii", [[], 0.1, [-1], [np.nan], ["8/255"], [[0.1]]])
def test_bad_radii(radii):
    with pytest.raises(ValueError, match="`radii`"):
        accuracy_by_radius(linear(), fmn(linear()), X, Y, radii=radii)


def test_an_attack_with_a_radius_and_mixed_norms_are_refused():
    model = linear()
    pgd = white_box("PGD", model, 0.01, max_iter=1, verbose=False)
    with pytest.raises(ValueError, match="keeps to one radius"):
        accuracy_by_radius(model, pgd, X, Y, radii=RADII)
    result = evaluate(model, pgd, X, Y)
    with pytest.raises(ValueError, match="different norms"):
        plot_accuracy_by_radius({"a": [result], "b": [replace(result, change=Ball(result.eps, 2))]})


def test_the_query_curve_follows_each_images_first_success():
    model = linear()
    attack = Square(model, eps=0.03, max_queries=40, seed=0, verbose=False)
    result = evaluate(model, attack, X, Y)
    curve, first = accuracy_by_queries(attack, result), result.records["first_success"]
    expected = [((first < 0) | (first > queries)).mean() for queries in curve.queries]
    assert [s.value for s in curve.attacker_view] == expected and expected[0] > expected[-1] == result.robust_accuracy
    attack.generate(X[:3], Y[:3])
    with pytest.raises(ValueError, match="last run"):
        accuracy_by_queries(attack, result)


def test_a_wrong_answer_outside_the_radius_does_not_count():
    model = linear()
    attack = HopSkipJump(model, max_queries=60, seed=0, verbose=False)
    curve = accuracy_by_queries(attack, evaluate(model, attack, X, Y, eps=0.05))
    assert attack.succeeded.mean() > 0.5
    assert curve.attacker_view[-1].value >= (0.05 * np.linalg.norm(W) < MARGINS).mean() > 0.5


def test_the_plot_shows_fresh_draws_beside_the_attackers_view_of_a_random_model():
    curves = {}
    for name, model in {"plain": linear(), "noisy": linear(0.1)}.items():
        attack = Square(model, eps=0.01, max_queries=40, seed=0, verbose=False)
        curves[name] = accuracy_by_queries(attack, evaluate(model, attack, X, Y, seed=0))
    figure = plot_accuracy_by_queries(curves)
    assert [text.get_text() for text in figure.legends[0].texts] == ["plain", "noisy", "noisy, fresh draws"]
    _, seen, fresh = (line.get_ydata()[-1] for line in figure.axes[0].lines)
    assert fresh > seen + 0.2
