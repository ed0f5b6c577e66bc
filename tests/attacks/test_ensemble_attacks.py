import numpy as np
import pytest
import torch
import torch.nn.functional as F
from art.attacks.evasion import ProjectedGradientDescent
from art.estimators.classification import PyTorchClassifier
from tiny import SHAPE, Linear, all_right, images, tiny_cnn, tiny_vit, trained, wrap
from torch import nn

from art_vit import Ensemble, evaluate
from art_vit.attacks import ARC, SAGA, AutoSAGA, BalancedSAGA
from art_vit.defences import PatchDrop, SmallNoise
from art_vit.estimators import GradientAveraging
from art_vit.evaluation import ensemble_outcome

X, Y = images(5), np.arange(5)
W = np.random.default_rng(1).normal(size=(2, *SHAPE)).astype(np.float32)
ALL = [SAGA, BalancedSAGA, AutoSAGA, ARC]


def linear(w, offset=0.0):
    return wrap(Linear(w, offset), nb_classes=2)


@pytest.mark.parametrize("kind", ALL)
@pytest.mark.parametrize("targeted", [False, True])
def test_reaches_a_linear_models_optimum(kind, targeted):
    attack = kind(linear(W[0] / 100), 0.03, targeted=targeted, verbose=False)
    np.testing.assert_allclose(
        attack.generate(X, np.full(5, int(targeted))), (X + 0.03 * np.sign(W[0])).clip(0, 1), atol=1e-6
    )


@pytest.mark.parametrize("targeted", [False, True])
def test_one_weight_is_arts_pgd(targeted):
    stock = PyTorchClassifier(tiny_vit(), nn.CrossEntropyLoss(), SHAPE, 5, clip_values=(0, 1), device_type="cpu")
    settings = {"eps": 0.05, "eps_step": 0.02, "max_iter": 5, "targeted": targeted, "verbose": False}
    expected = ProjectedGradientDescent(stock, **settings).generate(X, Y)
    saga = SAGA(Ensemble([wrap(tiny_cnn()), stock]), weights=[0, 1], attention=None, **settings)
    assert np.isclose(saga.generate(X, Y), expected, atol=1e-6).mean() > 0.999
    assert saga.gradients == [0, 5]


@pytest.mark.parametrize("attention", ["rollout", "rollout_times_image", None])
def test_a_step_follows_equations_4_to_6(attention):
    vit, cnn = wrap(tiny_vit()), wrap(tiny_cnn())
    mask = vit.attention_rollout(X)[:, None] if attention else 1
    mask = mask * X if attention == "rollout_times_image" else mask
    blend = 0.2 * mask * vit.loss_gradient(X, Y) + 0.8 * cnn.loss_gradient(X, Y)
    attack = SAGA(Ensemble([vit, cnn]), 0.03, 1, weights=[0.2, 0.8], attention=attention, verbose=False)
    np.testing.assert_allclose(attack.generate(X, Y), (X + 0.03 * np.sign(blend)).clip(0, 1), atol=1e-6)


def test_a_balanced_step_follows_its_formula():
    w = W * np.array([0.05, 0.002], np.float32).reshape(2, 1, 1, 1)
    members = [linear(w[0], 3), linear(w[1], 2)]
    weights = np.exp([-member.predict(X)[:, 1] / 2 for member in members])
    blend = sum(weights[m].reshape(-1, 1, 1, 1) * w[m] / np.linalg.norm(w[m]) for m in range(2))
    found = BalancedSAGA(Ensemble(members), 0.03, 1, verbose=False).generate(X, Y * 0)
    np.testing.assert_allclose(found, (X + 0.03 * np.sign(blend)).clip(0, 1), atol=1e-6)


def test_an_auto_saga_step_follows_the_gradient_of_its_smooth_stand_in():
    members, x, y = [linear(W[0] / 50, 3), linear(W[1] / 50, 3)], images(2, low=0.2, high=0.8), np.zeros(2, int)
    gradients = torch.tensor(np.stack([member.loss_gradient(x, y) * 2 for member in members]))
    alpha = torch.ones_like(gradients, requires_grad=True)
    # Neither member is fooled, so the sum of the margins is linear in the step.
    (-torch.tensor(W.sum(0) / 50) * 0.01 * torch.tanh(50 * (alpha * gradients).sum(0))).sum().backward()
    expected = ((1 - 1e6 * alpha.grad) * gradients).sum(0).sign().numpy()
    attack = AutoSAGA(Ensemble(members), 0.01, 1, learning_rate=1e6, verbose=False)
    np.testing.assert_allclose(attack.generate(x, y), x + 0.01 * expected, atol=1e-6)


def test_arc_fools_one_of_two_opposed_members_where_the_sum_cancels():
    ensemble, x = Ensemble([linear(W[0], 5), linear(-W[0], 5)]), np.full((1, *SHAPE), 0.5, np.float32)
    outcomes = [
        ensemble_outcome(ensemble, attack.generate(x, [0]), [0]).random[0]
        for attack in (SAGA(ensemble, 0.03, verbose=False), ARC(ensemble, 0.03, verbose=False))
    ]
    assert outcomes == [0, 0.5]


@pytest.mark.parametrize("kind", ALL)
def test_the_batch_changes_nothing(kind):
    ensemble = Ensemble([wrap(tiny_cnn()), wrap(tiny_vit(img_size=24), (3, 24, 24))])
    together, alone = (kind(ensemble, 0.05, 3, batch_size=size, verbose=False).generate(X, Y) for size in (5, 1))
    assert np.isclose(together, alone, atol=1e-6).mean() > 0.999 and np.abs(together - X).max() > 0.01


@pytest.mark.parametrize("kind", ALL)
def test_a_final_softmax_and_the_layout_change_nothing(kind):
    class ChannelsLast(nn.Module):
        def __init__(self):
            super().__init__()
            self.vit = tiny_vit()

        def forward(self, x):
            return F.softmax(self.vit(x.permute(0, 3, 1, 2)), dim=1)

    expected = kind(wrap(tiny_vit()), 0.05, 2, verbose=False).generate(X, Y)
    other = kind(wrap(ChannelsLast(), (16, 16, 3), channels_first=False), 0.05, 2, verbose=False)
    assert (
        np.isclose(other.generate(X.transpose(0, 2, 3, 1), Y), expected.transpose(0, 2, 3, 1), atol=1e-6).mean() > 0.999
    )


@pytest.mark.parametrize("kind", ALL)
def test_three_members_with_defences(kind):
    members = [
        trained("vit").with_defences(PatchDrop(0.1), seed=0),
        trained("cnn").with_defences(SmallNoise(0.05), seed=0),
    ]
    ensemble = Ensemble([*members, trained("mlp")], seed=0)
    x, y = all_right([trained(name) for name in ("vit", "cnn", "mlp")], 24)
    attack = kind(ensemble, 0.2, 6, nb_draws=2, verbose=False)
    result = evaluate(ensemble, attack, x, y, draws=5, seed=0)
    assert result.clean_accuracy > 0.85 and result.robust_accuracy < 0.35
    assert attack.gradients[0] == attack.gradients[1] == 2 * attack.gradients[2]


def test_balanced_saga_gets_past_consensus():
    members = [trained(name) for name in ("vit", "cnn", "mlp")]
    strict, (x, y) = Ensemble(members, "consensus"), all_right(members, 40)
    unaware, aware = (evaluate(strict, BalancedSAGA(e, 0.2, verbose=False), x, y) for e in (Ensemble(members), strict))
    assert aware.robust_accuracy < min(0.3, unaware.robust_accuracy)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": [1]}, "2 numbers"),
        ({"weights": [1, -1]}, "at least 0"),
        ({"eps": -1}, "`eps`"),
        ({"attention": True}, "one of"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        SAGA(Ensemble([wrap(tiny_cnn())] * 2), **settings)


def test_balanced_saga_fools_one_member_where_it_cannot_fool_both():
    reach = 0.03 * np.abs(W).reshape(2, -1).sum(1)
    members, x = [linear(W[0], 0.9 * reach[0]), linear(W[1], 3 * reach[1])], np.full((1, *SHAPE), 0.5, np.float32)
    attack = BalancedSAGA(Ensemble(members, "random"), 0.03, verbose=False)
    x_adv = attack.generate(x, np.zeros(1, int))
    assert [member.predict(x_adv).argmax() for member in members] == [1, 0]
    assert attack.gradients == [10, 10]


@pytest.mark.parametrize("kind", ALL)
def test_a_wrapped_ensemble_is_refused(kind):
    with pytest.raises(ValueError, match="cannot see the members"):
        kind(GradientAveraging(Ensemble([linear(W[0]), linear(W[1])], "random"), 2), 0.03)
