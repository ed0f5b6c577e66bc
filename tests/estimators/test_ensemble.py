import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from art.attacks.evasion import AutoProjectedGradientDescent
from art.defences.postprocessor import HighConfidence
from tiny import SHAPE, images, tiny_cnn, tiny_vit, wrap
from torch import nn

from art_vit import Ensemble
from art_vit.defences import AAA
from art_vit.defences.foreign import OnProbabilities


def constant(*probabilities):
    layer = nn.Linear(768, 3)
    layer.weight.data.zero_()
    layer.bias.data = torch.tensor(probabilities).log()
    return wrap(nn.Sequential(nn.Flatten(), layer), nb_classes=3)


def test_random_selection_draws_a_member_for_each_image():
    members = [wrap(tiny_vit()), wrap(tiny_cnn(), preprocessing=(0.5, 0.2))]
    x, y = images(200), np.zeros(200, int)
    for ask in (lambda c: c.predict(x, batch_size=200), lambda c: c.loss_gradient(x, y)):
        found = ask(Ensemble(members, seed=0))
        matches = np.array([np.isclose(found, ask(m), atol=1e-6, rtol=1e-3).reshape(200, -1).all(1) for m in members])
        assert (matches.sum(0) == 1).all() and 70 < matches[0].sum() < 130
        np.testing.assert_array_equal(found, ask(pickle.loads(pickle.dumps(Ensemble(members, seed=0)))))


def test_members_resize_inside_the_gradient_path():
    model, x = tiny_vit(img_size=32), torch.tensor(images(2), requires_grad=True)
    model(F.interpolate(x, 32, mode="bilinear"))[:, 1].sum().backward()
    ensemble = Ensemble([wrap(model, (3, 32, 32))], input_shape=SHAPE)
    np.testing.assert_allclose(ensemble.class_gradient(images(2), 1)[:, 0], x.grad, atol=1e-5)


@pytest.mark.parametrize(
    ("members", "majority", "consensus"),
    [
        ([(0.3, 0.4, 0.3), (0.3, 0.4, 0.3), (1e-4, 1e-4, 1.0)], 1, -1),
        ([(0.5, 0.1, 0.4), (0.1, 0.1, 0.8)], 2, -1),
        ([(0.51, 1e-3, 0.49), (1e-3, 0.52, 0.48)], 1, -1),
        ([(0.33, 0.33, 0.34), (0.1, 0.1, 0.8)], 2, 2),
        ([(1.0, 1e-30, 1e-30), (1.0, 1e-30, 1e-30)], 0, 0),
    ],
)
def test_votes(members, majority, consensus):
    members, x = [constant(*probabilities) for probabilities in members], images(1)
    assert Ensemble(members, "majority").predict(x).argmax() == majority
    strict = Ensemble(members, "consensus")
    assert strict.predict_labels(x) == [consensus]
    assert strict.predict(x).argmax() == (strict.reject_class if consensus < 0 else consensus)


@pytest.mark.parametrize("rule", ["random", "majority", "consensus"])
def test_apgd_accepts_an_ensemble(rule):
    ensemble, x = Ensemble([wrap(tiny_vit()), wrap(tiny_vit())], rule, seed=0), images(4)
    y = ensemble.predict(x).argmax(1)
    attack = AutoProjectedGradientDescent(
        ensemble, eps=0.3, max_iter=8, nb_random_init=1, loss_type="cross_entropy", verbose=False
    )
    assert (ensemble.predict(attack.generate(x, y)).argmax(1) != y).any()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Ensemble([]), "at least one"),
        (lambda: Ensemble([constant(1, 1, 1)], "majorty"), "Did you mean 'majority'"),
        (lambda: Ensemble([constant(1, 1, 1), wrap(tiny_cnn())]), "numbers of classes"),
        (lambda: Ensemble([wrap(tiny_cnn(), clip_values=(0, 255)), wrap(tiny_cnn())]), "clip_values"),
    ],
)
def test_bad_members(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_member_that_rejects_casts_no_vote():
    silent = wrap(tiny_cnn(), defences=[HighConfidence(0.99), AAA()])
    silent.model[-1].weight.data.zero_()
    voting = wrap(tiny_vit())
    x = images()
    np.testing.assert_array_equal(
        Ensemble([silent, silent, voting], "majority").predict_labels(x), voting.predict(x).argmax(1)
    )
    for rule in "majority", "consensus", "random":
        assert (Ensemble([silent, silent], rule).predict_labels(x) == -1).all()


def test_members_with_their_classes_in_another_order_are_refused():
    members = [constant(0.5, 0.3, 0.2), constant(0.5, 0.3, 0.2)]
    members[0].class_names = ["cat", "dog", "fox"]
    members[1].class_names = ["dog", "cat", "fox"]
    with pytest.raises(ValueError, match="another order"):
        Ensemble(members, "majority")


def test_a_gradient_does_not_change_how_a_members_answers_are_read():
    ensemble = Ensemble([constant(0.5, 0.3, 0.2).with_defences(OnProbabilities(HighConfidence(0.1)))])
    ensemble.loss_gradient(images(2), np.array([0, 1]))
    np.testing.assert_allclose(ensemble.predict(images(1)), np.log([[0.5, 0.3, 0.2]]), atol=1e-6)
