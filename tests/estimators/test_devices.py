"""What holds on accelerators, as far as a CPU can show it."""

import threading
from unittest import mock

import numpy as np
import pytest
import torch
from art.attacks.evasion import MomentumIterativeMethod, ProjectedGradientDescentNumpy
from tiny import images, tiny_cnn, tiny_vit, wrap
from torch import nn

from art_vit.defences import PatchDrop, SmallNoise
from art_vit.estimators.precision import full_precision
from art_vit.randomness import RandomStream, derive_seed, seeded

X = images()


def tf32():
    backends = torch.backends
    return [each.fp32_precision == "tf32" for each in (backends.cudnn.conv, backends.cuda.matmul)]


@pytest.mark.parametrize("switch", ["allow_tf32", "fp32_precision"])
def test_full_precision_turns_tf32_off_and_on_again(switch):
    matmul = torch.backends.cuda.matmul
    usual = matmul.fp32_precision
    setattr(matmul, switch, True if switch == "allow_tf32" else "tf32")
    try:
        with full_precision(False):
            assert tf32() == [True, True]
        with pytest.raises(KeyError), full_precision():
            assert tf32() == [False, False] and not torch.backends.cudnn.allow_tf32 and not matmul.allow_tf32
            raise KeyError
        assert tf32() == [True, True] and torch.backends.cudnn.allow_tf32 and getattr(matmul, switch)
    finally:
        matmul.allow_tf32, matmul.fp32_precision = False, usual


def test_tf32_stays_off_until_the_last_thread_is_done():
    entered, may_leave = threading.Event(), threading.Event()

    def hold():
        with full_precision():
            entered.set()
            may_leave.wait()

    with full_precision():
        (thread := threading.Thread(target=hold)).start()
        entered.wait()
    meanwhile = tf32()[0]
    may_leave.set()
    thread.join()
    assert not meanwhile and tf32()[0]


def test_defended_estimators_share_one_copy_in_half_precision():
    model, used = tiny_vit(), set()
    model.blocks[0].mlp.fc1.register_forward_hook(
        lambda layer, *_: used.add((layer.weight.dtype, layer.weight.data_ptr()))
    )
    plain = wrap(model, precision="bfloat16")
    estimators = [plain, plain.with_defences(PatchDrop(0.2)), plain.with_defences(SmallNoise(0.1))]
    for estimator in estimators:
        estimator.predict(X)
    assert [dtype for dtype, _ in used].count(torch.bfloat16) == 1


class Cancelling(nn.Module):
    def forward(self, x):
        return (x + 4096) - 4096


def test_auto_precision_must_agree_with_float32(monkeypatch):
    monkeypatch.setattr(
        "art_vit.estimators.classifier.resolve_precision", lambda name, _: "float16" if name == "auto" else name
    )
    overflowing = tiny_cnn()
    overflowing[1].running_var[0] = 1e5
    for model in overflowing, nn.Sequential(Cancelling(), tiny_vit()):
        np.testing.assert_array_equal(wrap(model, precision="auto").predict(X), wrap(model).predict(X))
    assert wrap(tiny_cnn(), precision="auto").precision == "float16"
    assert wrap(tiny_vit(), precision="auto", defences=[PatchDrop(0.5), SmallNoise(0.3)]).precision == "float16"


def test_a_seed_draws_the_same_on_every_gpu_index():
    def seeds(*devices):
        stream = RandomStream(7)
        with mock.patch.object(torch, "Generator", lambda _, on_cpu=torch.Generator: on_cpu()):
            return [stream.generator(torch.device(device)).initial_seed() for device in devices]

    first, second = seeds("cuda:1", "cuda:0")
    assert [first] == seeds("cuda:0") and first != second
    assert seeds("cuda:1", "cpu")[1] == derive_seed(derive_seed(7), "cpu")


def test_on_mps_arts_pgd_keeps_its_float64_on_the_host():
    classifier = wrap(tiny_cnn())
    on_torch = MomentumIterativeMethod(classifier, max_iter=3, verbose=False)
    with mock.patch.object(classifier, "_device", torch.device("mps")):
        classifier.set_params(clip_values=(0, 1))
    on_host = MomentumIterativeMethod(classifier, max_iter=3, verbose=False)
    assert isinstance(on_host._attack, ProjectedGradientDescentNumpy)
    np.testing.assert_allclose(on_host.generate(X), on_torch.generate(X), atol=1e-6)


def test_a_seed_reaches_the_generator_of_mps(monkeypatch):
    generator = torch.Generator()
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    for name, method in {
        "manual_seed": "manual_seed",
        "get_rng_state": "get_state",
        "set_rng_state": "set_state",
    }.items():
        monkeypatch.setattr(torch.mps, name, getattr(generator, method))
    before, draws = generator.get_state(), []
    for seed in 0, 0, 1:
        with seeded(seed):
            draws.append(torch.rand((), generator=generator))
    assert draws[0] == draws[1] != draws[2] and torch.equal(generator.get_state(), before)
