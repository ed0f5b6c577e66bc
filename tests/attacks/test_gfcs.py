"""GFCS in both forms, against linear models."""

import numpy as np
import pytest
import torch
from art.estimators.classification import BlackBoxClassifier
from tiny import Linear, images, wrap
from torch import nn

from art_vit.attacks import GFCS, MEF
from art_vit.defences import AAA, SmallNoise

SHAPE = (3, 8, 8)
W, OTHER = np.random.default_rng(0).normal(size=(2, *SHAPE)).astype(np.float32)
X, Y = images(6, SHAPE, low=0.499, high=0.501), np.zeros(6, int)
TRANSFER = {"nb_copies": 1, "seed": 0, "verbose": False}


def make(estimator, surrogates, eps=0.05, max_queries=100, **settings):
    return GFCS(estimator, surrogates, eps=eps, max_queries=max_queries, transfer_steps=2, **TRANSFER, **settings)


def linear(w, offset=0.0, **settings):
    return wrap(Linear(w, offset), w.shape, 2, seed=0, **settings)


def gains(x_adv, w=W):
    return ((x_adv - 0.5) * w).sum((1, 2, 3))


@pytest.mark.parametrize(("norm", "step"), [(np.inf, np.sign(W)), (2, W / np.linalg.norm(W))])
def test_the_papers_search_steps_along_the_gradient_either_way(norm, step):
    target = linear(W, 0.04 * (step * W).sum())
    for surrogate, queries in (linear(W), 2), (linear(-W), 3):
        attack = make(target, surrogate, norm=norm, eps_step=0.05, noisy=False)
        np.testing.assert_allclose(attack.generate(X, Y), X + 0.05 * step, atol=1e-6)
        assert (attack.queries == queries).all() and attack.succeeded.all()


def test_a_mix_of_logits_helps_where_the_margin_does_not():
    def three_classes(rows, bias):
        layer = nn.Linear(W.size, 3)
        layer.weight.data, layer.bias.data = torch.tensor(np.stack(rows)).flatten(1), torch.tensor(bias)
        return wrap(nn.Sequential(nn.Flatten(), layer), SHAPE, 3, preprocessing=(0.5, 1.0))

    # The surrogate's margin has no gradient at all, and only its third class points the way.
    target, surrogate = three_classes([0 * W, W, 0 * W], [0, -5.0, -9]), three_classes([0 * W, 0 * W, W], [0.0, 0, 0])
    assert gains(make(target, surrogate, noisy=False).generate(X, Y)).min() > 5


@pytest.mark.parametrize("defence", [SmallNoise(0.05), [SmallNoise(0.01), AAA()], AAA()], ids=["noise", "both", "AAA"])
def test_never_worse_than_sending_no_query(defence):
    surrogate = linear(W + OTHER)
    transferred = gains(MEF(surrogate, 0.05, 2, **TRANSFER).generate(X, Y))
    target = linear(W, transferred.mean() - 1, defences=defence)
    assert gains(make(target, surrogate).generate(X, Y)).min() > transferred.mean() - 1


@pytest.mark.parametrize(("norm", "eps", "dual"), [(np.inf, 0.05, 1), (2, 0.7, 2)])
def test_under_noise_it_finds_the_surrogate_to_trust(norm, eps, dual):
    surrogates, best = [linear(OTHER), linear(W)], eps * np.linalg.norm(W.ravel(), dual)
    target = linear(W, 2 * best, defences=SmallNoise(0.02))
    assert gains(MEF(surrogates, eps, 2, norm=norm, **TRANSFER).generate(X, Y)).max() < 0.8 * best
    attack, target.model.plain.seen = make(target, surrogates, eps, norm=norm), 0
    assert gains(attack.generate(X, Y)).min() > 0.9 * best
    assert attack.queries.sum() == target.model.plain.seen and attack.queries.max() <= 100


@pytest.mark.parametrize("noisy", [False, True, None])
def test_a_black_box_with_channels_last_and_a_smaller_surrogate(noisy):
    coarse = W[:, :4, :4].copy()
    w, mask = coarse.repeat(2, 1).repeat(2, 2), (np.arange(8) < 7)[:, None]
    model = linear(w, 3.0)
    target = BlackBoxClassifier(lambda x: model.predict(x.transpose(0, 3, 1, 2)), (8, 8, 3), 2, clip_values=(0, 1))
    attack = make(target, linear(coarse), max_queries=600, noisy=noisy, targeted=True)
    x_adv = attack.generate(X.transpose(0, 2, 3, 1), Y + 1, mask=mask).transpose(0, 3, 1, 2)
    assert gains(x_adv, w).min() > 3 and np.array_equal(x_adv[..., 7], X[..., 7])
    assert attack.succeeded.all() and attack.queries.max() < 100


@pytest.mark.parametrize(
    ("surrogates", "message"),
    [
        ([], "at least one"),
        (Linear(W), "PyTorchClassifier"),
        (wrap(nn.Flatten(), SHAPE, 192), "number of classes"),
        (linear(W, clip_values=(0, 255)), "clip_values"),
        (linear(W[:1]), "number of channels"),
    ],
)
def test_surrogates_must_fit_the_target(surrogates, message):
    with pytest.raises(ValueError, match=message):
        make(linear(W), surrogates)
