import os
import random
import weakref

import numpy as np
import pytest
import torch
from art.defences.postprocessor import GaussianNoise, Rounded
from art.defences.preprocessor import JpegCompression
from art.estimators.classification import BlackBoxClassifier, PyTorchClassifier
from tiny import SHAPE, images, tiny_cnn, tiny_vit, wrap
from torch import nn
from torchvision.transforms import v2

from art_vit import Ensemble, VisionClassifier
from art_vit.defences import PatchDrop, SmallNoise
from art_vit.estimators.gradients import GradientError
from art_vit.estimators.repeatability import are_drawn_alike
from art_vit.estimators.views import Answers
from art_vit.randomness import seeded

X = images()
LARGE = (3, 224, 224)
MODULE_GENERATOR = np.random.RandomState(0)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.seen = function, 0

    def forward(self, x):
        self.seen += len(x)
        return self.function(x)


def flipping(uniform, rate=0.02, where=lambda x: True):
    """Answers class 0, but for `rate` of the images that `where` picks."""

    def answer(x):
        flips = [bool(where(image)) and float(uniform()) < rate for image in x]
        return nn.functional.one_hot(torch.tensor(flips).long(), 2).float()

    return Apply(answer)


def sources():
    numpy, python, held = np.random.default_rng(0), random.Random(0), {"generator": [torch.Generator()]}
    return {
        "torch": lambda: torch.rand(()),
        "numpy": lambda: np.random.rand(),
        "python": lambda: random.random(),
        "private numpy": lambda: numpy.random(),
        "private python": lambda: python.random(),
        "private torch": lambda: torch.rand((), generator=held["generator"][0]),
        "of the module": lambda: MODULE_GENERATOR.rand(),
    }


ENTROPY = {"made afresh": lambda: np.random.default_rng().random(), "the system's": lambda: os.urandom(1)[0] / 256}


@pytest.mark.parametrize("source", sources())
def test_rare_flips_are_found_in_a_few_passes(source):
    model = flipping(sources()[source])
    assert not wrap(model, LARGE, 2).is_deterministic
    assert model.seen <= 4


@pytest.mark.parametrize("source", ENTROPY)
def test_fresh_entropy_shows_in_the_scores_and_rare_flips_are_drawn_afresh(source):
    uniform = ENTROPY[source]
    noisy = Apply(lambda x: x + 1e-3 * sum(uniform() for _ in range(64)))
    assert not wrap(nn.Sequential(noisy, nn.AvgPool2d(14), tiny_cnn()), LARGE).is_deterministic
    labels = Answers(wrap(flipping(uniform), LARGE, 2)).drawn_labels(images(4, LARGE), 250, 4)
    assert 0 < labels.mean() < 0.06


def test_answers_that_change_without_a_generator_are_found():
    turns = iter(range(10**6))
    assert not wrap(flipping(lambda: next(turns) % 50 / 50), nb_classes=2).is_deterministic


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: wrap(tiny_vit()), True),
        (lambda: wrap(tiny_cnn().train()), True),
        (lambda: wrap(nn.Sequential(Apply(torch.sin), tiny_cnn()), postprocessing_defences=Rounded(2)), True),
        (lambda: wrap(tiny_cnn(), defences=JpegCompression((0, 1), channels_first=True)), True),
        (lambda: PyTorchClassifier(tiny_cnn(), nn.CrossEntropyLoss(), SHAPE, 5), True),
        (lambda: Ensemble([wrap(tiny_cnn())]), True),
        (lambda: Ensemble([wrap(tiny_cnn()), wrap(tiny_vit())], "consensus"), True),
        (lambda: Ensemble([wrap(tiny_cnn()), wrap(tiny_cnn())], "random"), False),
        (lambda: wrap(nn.Sequential(v2.GaussianNoise(sigma=1e-9), tiny_cnn())), False),
        (lambda: wrap(nn.Sequential(v2.RandomHorizontalFlip(0.01), tiny_cnn())), False),
        (lambda: wrap(tiny_cnn(), postprocessing_defences=GaussianNoise(0.1)), False),
        (lambda: wrap(tiny_vit(), defences=PatchDrop(0.01)), False),
        (lambda: wrap(tiny_cnn(), defences=SmallNoise(1e-12)), False),
    ],
)
def test_what_is_random(make, expected):
    assert Answers(make()).is_deterministic == expected


def test_a_change_to_the_model_is_noticed():
    layer = Apply(torch.sin)
    classifier = wrap(nn.Sequential(layer, tiny_cnn()))
    assert classifier.is_deterministic
    layer.function = lambda x: x + 0.01 * torch.randn_like(x)
    assert not classifier.is_deterministic


def test_asking_leaves_every_generator_where_it_was():
    def answers(ask):
        draws = [sources()[name] for name in ("torch", "numpy", "python", "private numpy", "private torch")]
        model = nn.Sequential(Apply(lambda x: x + sum(float(draw()) for draw in draws) / 9), tiny_vit())
        classifier = wrap(model, defences=[SmallNoise(0.1), PatchDrop(0.2)], seed=0)
        with seeded(1, private=False):
            ask(classifier)
            return classifier.predict(X)

    np.testing.assert_array_equal(answers(lambda c: c.is_deterministic), answers(lambda c: None))


def test_calls_that_may_be_counted_are_never_spent_on_probes():
    asked = []

    def predict(x, **_):
        asked.append(len(x))
        return np.eye(5)[[0] * len(x)]

    class Own(VisionClassifier):
        def predict(self, x, **_):
            return predict(x)

    own = Own(Apply(predict), None, SHAPE, 5)
    assert not own.is_deterministic
    for estimator in (own, BlackBoxClassifier(predict, SHAPE, 5)):
        assert not Answers(estimator).is_deterministic and not asked
        assert Answers(estimator).drawn_labels(X, 3, 64).shape == (3, 6) and sum(asked) == 18
        asked.clear()


@pytest.mark.parametrize("source", ["private numpy", "made afresh"])
def test_a_model_that_is_random_on_one_image_only_is_drawn_afresh(source):
    x = images(40)
    x[17, 0, 0, 0] = 0.125
    model = flipping((sources() | ENTROPY)[source], 0.5, where=lambda image: image[0, 0, 0] == 0.125)
    labels = Answers(wrap(model, nb_classes=2)).drawn_labels(x, 40, 64)
    assert 0 < labels[:, 17].sum() == labels.sum() < 40


def test_one_pass_stands_for_all_where_the_model_repeats_itself():
    counter, x = Apply(lambda x: x), images(32, LARGE)
    classifier = wrap(nn.Sequential(counter, nn.AvgPool2d(14), tiny_cnn()), LARGE)
    labels = Answers(classifier).drawn_labels(x, 10, 8)
    assert counter.seen <= 40
    np.testing.assert_array_equal(labels, [classifier.predict(x).argmax(1)] * 10)


def test_watching_keeps_no_batch_alive():
    batches, alive = [], []

    def note(x):
        batches.append(weakref.ref(x))
        alive.append(sum(batch() is not None for batch in batches))
        return x

    Answers(wrap(nn.Sequential(Apply(note), tiny_cnn()))).drawn_labels(images(16), 10, 2)
    assert len(alive) > 8 and max(alive) <= 2


def test_a_seed_covers_pythons_generator():
    state, draws = random.getstate(), []
    for seed in (0, 0, 1):
        with seeded(seed):
            draws.append(random.random())
    assert draws[0] == draws[1] != draws[2] and random.getstate() == state


@pytest.mark.parametrize(
    ("function", "kind"), [(torch.Tensor.detach, ValueError), (lambda x: x + (x - x).sqrt(), FloatingPointError)]
)
def test_unusable_gradients_share_one_error(function, kind):
    with pytest.raises(GradientError) as caught:
        wrap(nn.Sequential(Apply(function), tiny_cnn())).loss_gradient(X, np.zeros(6, int))
    assert isinstance(caught.value, kind)


@pytest.mark.parametrize(("scale", "shift", "are_alike"), [(1, 0, True), (0, 0, False), (2, 0, False), (1, 1, False)])
def test_draws_are_told_apart_by_their_spread_or_their_mean(scale, shift, are_alike):
    generator = np.random.default_rng(0)
    scores = generator.normal(0, 10, (6, 10))
    first, second = generator.normal(size=(2, 16, 6, 10))
    assert are_drawn_alike(scores + first, scores + scale * second + shift, 0.01) == are_alike


def test_draws_that_images_share_or_that_differ_by_rounding_are_alike():
    generator = np.random.default_rng(0)
    for first, second in generator.normal(size=(20, 2, 16, 1, 10)).repeat(16, 3):
        assert are_drawn_alike(first, second, 0.01)
    assert are_drawn_alike(np.ones((16, 6, 10)), np.full((16, 6, 10), 1.0001), 0.01)
