"""The shortcuts on large models change no answer."""

import pickle

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from art.attacks.evasion import ProjectedGradientDescent
from tiny import enliven
from torch import nn

from art_vit import VisionClassifier, defences
from art_vit.attacks import NES, LabelRegression, Square, white_box
from art_vit.estimators import chunks

SHAPE = (3, 96, 96)
X = np.random.default_rng(0).random((7, *SHAPE), np.float32)
Y = np.arange(7) % 5
DEFENCES = [
    defences.PatchPermutation(0.3),
    defences.PatchDrop(0.3),
    defences.PatchDrop(0.3, fixed_count=True),
    [defences.AttentionPerturbation(0.3), defences.ActivationNoise(0.3), defences.SmallNoise(0.1)],
]


@pytest.fixture
def model(monkeypatch):
    """Its widest layer holds 10 tokens of 1,536 floats, which is less than the image, so a chunk has 3 images."""
    monkeypatch.setattr(chunks, "_CHUNK_BYTES", dict.fromkeys(chunks._CHUNK_BYTES, 3 * X[0].nbytes))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    torch.manual_seed(0)
    sizes = {"img_size": 96, "patch_size": 32, "embed_dim": 128, "mlp_ratio": 12, "depth": 2, "num_heads": 2}
    return enliven(timm.create_model("vit_tiny_patch16_224", num_classes=5, **sizes)).eval()


def wrap(module, **settings):
    return VisionClassifier(module, input_shape=SHAPE, nb_classes=5, seed=0, **{"device": "cpu", **settings})


def calls_of(module):
    calls = []
    module.register_forward_hook(lambda _, inputs, __: calls.append((len(inputs[0]), inputs[0].dtype)))
    return calls


def test_chunks_give_the_plain_models_logits_and_gradients(model):
    x = torch.tensor(X, requires_grad=True)
    logits = model(x)
    (gradient,) = torch.autograd.grad(F.cross_entropy(logits, torch.tensor(Y)), x)
    calls, classifier = calls_of(model), wrap(model)
    np.testing.assert_allclose(classifier.predict(X), logits.detach(), atol=1e-4)
    np.testing.assert_allclose(classifier.loss_gradient(X, Y), gradient, atol=1e-4 * float(gradient.abs().max()))
    assert [count for count, _ in calls] == [3, 3, 1] * 2
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())


@pytest.mark.parametrize(("starts", "labels"), [(0, Y), (1, Y), (1, None), (3, Y)])
def test_pgd_equals_arts_and_predicts_only_where_the_answer_is_used(model, starts, labels):
    classifier, calls = wrap(model, precision="float32"), calls_of(model)
    settings = {"eps": 0.002, "eps_step": 0.001, "max_iter": 2, "num_random_init": starts, "verbose": False}
    np.random.seed(0)
    found = white_box("PGD", classifier, **settings).generate(X, labels)
    assert (sum(count for count, _ in calls) == 2 * len(X)) == (starts <= 1 and labels is not None)
    np.random.seed(0)
    np.testing.assert_allclose(found, ProjectedGradientDescent(classifier, **settings).generate(X, labels), atol=1e-6)


def test_a_pickle_runs_in_the_same_chunks(model):
    classifier = wrap(model)
    logits = classifier.predict(X)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(classifier)).predict(X), logits)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("defence", DEFENCES, ids=repr)
def test_a_seed_gives_the_same_draws_in_chunks_as_in_one_batch(model, defence, checkpointing):
    model.set_grad_checkpointing(checkpointing)

    def answers():
        classifier = wrap(model, defences=defence)
        return classifier.predict(X), classifier.loss_gradient(X, Y), classifier.predict(X)

    calls = calls_of(model)
    in_chunks = answers()
    assert max(count for count, _ in calls) == 3
    with model.patch_embed.register_forward_hook(lambda *_: None):
        whole = answers()
    assert calls[-1][0] == len(X)
    for found, expected in zip(in_chunks, whole, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())
    assert np.abs(whole[0] - whole[2]).max() > 1e-2


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


@pytest.mark.parametrize("layer", [Centred(), nn.BatchNorm2d(3, track_running_stats=False)], ids=repr)
def test_a_model_that_mixes_its_images_gets_the_whole_batch(model, layer):
    mixing = nn.Sequential(layer, model).eval()
    np.testing.assert_array_equal(wrap(mixing).predict(X), mixing(torch.tensor(X)).detach())


def test_activations_and_attention_cover_every_image(model):
    classifier = wrap(model)
    expected = model.patch_embed(torch.tensor(X)).detach()
    np.testing.assert_allclose(classifier.get_activations(X, "patch_embed"), expected, atol=1e-5)
    one_by_one = classifier.attention_rollout(X, batch_size=1)
    np.testing.assert_allclose(classifier.attention_rollout(X), one_by_one, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "defence", "precision", "rounds"),
    [
        (Square, defences.AttentionPerturbation(0.5), "bfloat16", True),
        (LabelRegression, defences.AttentionPerturbation(0.5), "bfloat16", True),
        (Square, defences.AttentionPerturbation(0.5), "float32", False),
        (Square, defences.ActivationNoise(1e-4), "bfloat16", False),
        (Square, None, "bfloat16", False),
        (NES, defences.AttentionPerturbation(0.5), "bfloat16", False),
    ],
)
def test_queries_run_in_bfloat16_only_under_far_larger_noise(model, kind, defence, precision, rounds):
    classifier = wrap(model, defences=defence, precision=precision)
    labels = wrap(model).predict(X[:3]).argmax(1)
    keeps_going = {} if kind is LabelRegression else {"margin": 1e3}
    attack = kind(classifier, eps=1e-3, max_queries=100, seed=0, verbose=False, **keeps_going)
    calls = calls_of(model)
    attack.generate(X[:3], labels)
    rounded = sum(count for count, dtype in calls if dtype == torch.bfloat16)
    assert rounded > 0.8 * attack.queries.sum() if rounds else rounded <= 3
    assert sum(count for count, _ in calls) == attack.queries.sum()
    assert attack.queries.max() <= 100


def test_under_noise_the_first_seven_confirmations_run_in_float32_and_the_rest_in_bfloat16(model):
    with torch.no_grad():
        model.head.bias[0] += 5 * model(torch.tensor(X[:1])).abs().max()
    classifier = wrap(model, defences=defences.SmallNoise(0.5), precision="bfloat16")
    attack = LabelRegression(classifier, eps=1e-3, max_queries=100, seed=0, verbose=False)
    calls = calls_of(model)
    attack.generate(X[:1], np.array([1]))
    dtypes = [dtype for count, dtype in calls for _ in range(count)]
    assert dtypes[-63:] == [torch.float32] * 7 + [torch.bfloat16] * 56
