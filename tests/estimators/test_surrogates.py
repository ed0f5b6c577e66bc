import numpy as np
import pytest
import torch
from art.defences.preprocessor.preprocessor import PreprocessorPyTorch
from tiny import all_right, trained
from torch import nn

from art_vit import evaluate
from art_vit.attacks import white_box
from art_vit.defences import SmallNoise
from art_vit.estimators import BPDA, GradientAveraging
from art_vit.evaluation import EvaluationWarning


class Quantiser(PreprocessorPyTorch):
    def forward(self, x, y=None):
        return (x * 8).round() / 8, y


class Rounding(nn.Module):
    def forward(self, x):
        return (x * 4).round() / 4


@pytest.mark.parametrize("name", ["PGD", "APGD"])
@pytest.mark.parametrize("inside", [False, True])
def test_bpda_passes_a_quantiser_that_pgd_cannot(name, inside):
    plain = trained("mlp")
    if inside:
        defended = plain.with_defences(None, model=nn.Sequential(Rounding(), plain.model.plain))
    else:
        defended = plain.with_defences(Quantiser())
    x, y = all_right([defended], 40)
    with pytest.warns(EvaluationWarning, match="changed no image"):
        assert (
            evaluate(defended, white_box("PGD", defended, 0.25, verbose=False, num_random_init=0), x, y).robust_accuracy
            == 1
        )
    surrogate = BPDA(defended, plain if inside else None)
    np.testing.assert_array_equal(surrogate.predict(x), defended.predict(x))
    assert (
        evaluate(defended, white_box(name, surrogate, 0.25, max_iter=10, verbose=False), x, y, seed=0).robust_accuracy
        < 0.1
    )


def test_bpda_is_the_gradient_at_the_quantised_point():
    plain = trained("mlp")
    x, y = all_right([plain], 5)
    found = BPDA(plain.with_defences(Quantiser())).loss_gradient(x, y)
    np.testing.assert_allclose(found, plain.loss_gradient(np.round(x * 8) / 8, y), atol=1e-6)
    with pytest.raises(ValueError, match="substitute"):
        BPDA(plain)


def test_averaging_is_the_mean_of_single_gradients():
    x, y = all_right([trained("mlp")], 5)

    def noisy():
        return trained("mlp").with_defences(SmallNoise(0.3), seed=0)

    single = noisy()
    expected = np.mean([single.loss_gradient(x, y) for _ in range(8)], axis=0)
    np.testing.assert_allclose(GradientAveraging(noisy(), 8).loss_gradient(x, y), expected, atol=1e-6)
    single, images = noisy(), torch.tensor(x, requires_grad=True)
    logits = GradientAveraging(noisy(), 8).model(images)
    logits[:, 3].sum().backward()
    np.testing.assert_allclose(logits.detach(), np.mean([single.predict(x) for _ in range(8)], axis=0), atol=1e-5)
    np.testing.assert_allclose(
        images.grad, np.mean([single.class_gradient(x, 3)[:, 0] for _ in range(8)], axis=0), atol=1e-5
    )
