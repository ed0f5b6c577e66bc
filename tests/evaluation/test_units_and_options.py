"""Radii in other units, masks, attacks with no radius, rejections, and what a log shows."""

from functools import partial

import numpy as np
import pytest
from art.attacks import evasion
from tiny import Linear, wrap

from art_vit import Ensemble, evaluate
from art_vit.attacks import Square, TorchAttack, white_box
from art_vit.evaluation import audit, compare_ensemble_attacks, judge, transfer_matrix

SHAPE = (1, 4, 4)
# Class 1 wins where the mean pixel is over 0.5, so these images are robust within 0.04, 0.08, 0.15 and 0.3.
X = np.float32([0.54, 0.58, 0.35, 0.2])[:, None, None, None] * np.ones(SHAPE, np.float32)
Y = np.array([1, 1, 0, 0])
QUIET = {"verbose": False}


def bright(offset=0.0, **settings):
    return wrap(Linear(np.ones(SHAPE), offset), SHAPE, 2, **settings)


def wide(clip_values=(0, 255)):
    return bright(clip_values=clip_values, preprocessing=(0, 255))


@pytest.mark.parametrize(
    "measure",
    [
        lambda eps: evaluate(wide(), white_box("FGSM", wide(), eps), X * 255, Y),
        lambda eps: evaluate(wide(None), evasion.FastGradientMethod(wide(None), eps=eps), X * 255, Y),
        lambda eps: transfer_matrix({"a": wide()}, X * 255, Y, eps=eps, attacks=["FGSM"], **QUIET),
        lambda eps: compare_ensemble_attacks(Ensemble([wide(), wide()]), X * 255, Y, eps=eps, nb_gradients=2, **QUIET),
    ],
)
def test_a_radius_in_other_units_than_the_pixels_is_refused(measure, recwarn):
    measure(8.0)
    assert not [each for each in recwarn if "grey level" in str(each.message)]
    with pytest.raises(ValueError, match=r"less than one grey level.* pass 8"):
        measure(8 / 255)


def test_the_judge_and_the_audit_refuse_it_too_and_warn_of_half_a_grey_level():
    photo = wrap(Linear(np.ones((3, 32, 32))), (3, 32, 32), 2, clip_values=(0, 255))
    x = np.full((1, 3, 32, 32), 9, np.float32)
    audited = partial(audit, wide(), X * 255, Y, max_queries=3, threat_models=["labels"], **QUIET)
    for measure in audited, partial(judge, wide(), X * 255, X * 255, Y), partial(judge, photo, x, x, [1], norm=2):
        with pytest.raises(ValueError, match="units of the images"):
            measure(eps=0.03)
    assert any("less than one grey level" in text for text in audited(eps=0.5).warnings)
    assert not judge(photo, x, x, [1], eps=128, norm=2).warnings


def test_evaluate_holds_every_attack_to_a_mask_or_refuses_it():
    class Careless(evasion.FastGradientMethod):
        def generate(self, x, y, mask):
            return super().generate(x, y)

    model, half = bright(), np.arange(16).reshape(SHAPE) < 8
    for attack in (white_box("PGD", model, 0.1, **QUIET), Careless(model, eps=0.1)):
        result = evaluate(model, attack, X, Y, mask=half)
        assert result.held.tolist() == [0, 1, 1, 1] and (result.x_adv == X)[:, ~half].all()
    assert result.nb_projected == 4
    with pytest.raises(ValueError, match="does not obey a `mask`"):
        evaluate(model, Square(model, eps=0.1, **QUIET), X, Y, mask=half)


def test_an_l0_attack_or_norm_is_refused_with_the_cause():
    model = bright()
    for attack in (evasion.SaliencyMapMethod(model), TorchAttack(model, "OnePixel")):
        with pytest.raises(ValueError, match=r"changes a few pixels.*L0"):
            evaluate(model, attack, X, Y, eps=0.1)
    with pytest.raises(ValueError, match="`norm` must be"):
        evaluate(model, white_box("FGSM", model, 0.1), X, Y, eps=3, norm=0)


def test_a_rejection_in_the_transfer_matrix_is_not_fooled():
    """The members disagree between means of 0.47 and 0.5, where the second image's example lands."""
    models = {"plain": bright(), "strict": Ensemble([bright(), bright(-16 * 0.03)], "consensus")}
    found = transfer_matrix(models, X, Y, eps=0.1, attacks=["FGSM"], **QUIET)
    assert [found.cell("plain", name)[0].value for name in models] == [0.5, 0.25]
