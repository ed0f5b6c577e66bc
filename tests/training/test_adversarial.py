import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from art.attacks.evasion import ProjectedGradientDescent
from tiny import Linear, digit_model, digits, images, tiny_cnn, tiny_vit, trained, wrap
from torch import nn

from art_vit import evaluate, finetune
from art_vit.defences import PatchDrop, SmallNoise
from art_vit.estimators.training import Trainer
from art_vit.evaluation import Evaluation, EvaluationWarning
from art_vit.threats import Ball
from art_vit.training.checkpoints import copied_weights
from art_vit.training.hardening import Hardener
from art_vit.training.losses import Losses
from art_vit.training.optimizers import Muon
from art_vit.training.parts import embedding, heads
from art_vit.training.recipe import Recipe
from art_vit.training.watch import Effort, Examination, Watch

X, Y, TEST_X, TEST_Y = digits()


def under_arts_pgd(model, eps, norm):
    attack = ProjectedGradientDescent(model, norm, eps, eps / 4, max_iter=8, batch_size=400, verbose=False)
    return evaluate(model, attack, TEST_X, TEST_Y, seed=0)


@pytest.fixture
def one_check(monkeypatch):
    """The checks take most of a small run's time."""
    monkeypatch.setattr(Hardener, "steps_to_check", lambda self, nb_epochs: {self._total})


def same(first, second):
    return all(torch.equal(value, second[name]) for name, value in first.items())


@pytest.mark.parametrize(
    ("options", "gain"),
    [
        ({"eps": 0.15}, 0.15),
        pytest.param({"eps": 0.7, "norm": 2}, 0.1, marks=pytest.mark.slow),
        pytest.param({"eps": 0.15, "trades_weight": 1}, 0.15, marks=pytest.mark.slow),
    ],
)
def test_the_model_withstands_another_attack_on_other_images(options, gain, capsys, one_check):
    model, ball = copy.deepcopy(trained("mlp")), (options["eps"], options.get("norm", np.inf))
    before = under_arts_pgd(model, *ball)
    result = finetune(model, X, Y, nb_epochs=3, held_out=32, **options)
    after, printed = under_arts_pgd(model, *ball), capsys.readouterr().out
    assert after.robust_accuracy > before.robust_accuracy + gain and after.clean_accuracy > 0.75
    assert len(result) == 3 and pickle.loads(pickle.dumps(result)).checks == result.checks
    assert "32 held-out images, under 10 steps of PGD" in printed
    for name, weights in ("Before", trained("mlp")), ("After", model):
        clean = np.mean(weights.predict(X[result.held_out]).argmax(1) == Y[result.held_out])
        assert f"{name:8}{clean:.1%}" in printed


def test_fare_needs_no_labels_and_leaves_the_head(capsys, one_check):
    def drift(model):
        """The worst change of the embedding among random corners of the ball."""
        x = torch.from_numpy(TEST_X)
        noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).sign() * 0.15
        attacked = model.model.plain[:-1](((x + noise).clamp(0, 1) - 0.3) / 0.4)
        return (attacked - trained("mlp").model.plain[:-1]((x - 0.3) / 0.4)).square().sum(1).mean()

    model = copy.deepcopy(trained("mlp"))
    result = finetune(model, X, eps=0.15, nb_epochs=2, held_out=8)
    assert drift(model) < 0.9 * drift(trained("mlp"))
    assert same(model.model.plain[-1].state_dict(), trained("mlp").model.plain[-1].state_dict())
    assert result.before.clean_accuracy == 1 and "labelled by the starting model" in capsys.readouterr().out


def test_the_losses_equal_their_formulas(monkeypatch):
    module, x, labels = tiny_vit(), torch.from_numpy(images()), torch.arange(6) % 5
    model, attacked = wrap(module), x.flip(0)
    losses = Losses(Trainer(model, torch.optim.SGD(module.parameters())), Recipe(0.1, np.inf, "trades", 1, 2.5, 1))
    monkeypatch.setattr(Losses, "examples", lambda *_: attacked)
    p, q = module(x).softmax(1), module(attacked).softmax(1)
    trades = F.nll_loss(p.log(), labels) + 2.5 * (p * (p / q).log()).sum(1).mean()
    original, moved = (module.forward_features(batch)[:, 0] for batch in (x, attacked))
    fare = losses.fare(x, original, lambda run, batch: embedding(heads(model), run, batch), 1)
    torch.testing.assert_close(losses.trades(x, labels, 1), trades)
    torch.testing.assert_close(losses.fast(x, labels, 1, 500), ((1 - q[range(6), labels] ** 0.7) / 0.7).mean())
    torch.testing.assert_close(fare, (moved - original).square().sum(1).mean())


def test_muon_moves_a_hidden_matrix_along_its_gradients_singular_vectors():
    model = nn.Sequential(nn.Conv2d(2, 6, 2), nn.Flatten(), nn.Linear(6, 3))
    optimizer, start = Muon(model, 3, weight_decay=0), copy.deepcopy(model)
    generator = torch.Generator().manual_seed(0)
    gradients = [torch.randn(weight.shape, generator=generator) for weight in model.parameters()]
    for weight, gradient in zip(model.parameters(), gradients, strict=True):
        weight.grad = gradient.clone()
    optimizer.step()
    left, _, right = torch.linalg.svd(gradients[0].flatten(1), full_matrices=False)
    step = (start[0].weight - model[0].weight).flatten(1) / (1e-3 * 0.2 * 8**0.5)
    torch.testing.assert_close(left.T @ step @ right.T, torch.eye(6), atol=0.35, rtol=0)
    torch.testing.assert_close(start[2].weight - model[2].weight, 1e-3 * gradients[2].sign(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("norm", [np.inf, 2])
def test_the_held_out_attack_finds_a_linear_models_exact_robust_accuracy(norm):
    w, x = np.random.default_rng(0).normal(size=(3, 16, 16)), images(40, low=0.3, high=0.7)
    score = ((x - 0.5) * w).sum((1, 2, 3))
    reach = np.abs(score) / np.linalg.norm(w.ravel(), 1 if norm == np.inf else 2)
    examination = Examination(x, (score > 0).astype(int), float(np.median(reach)), norm, 16, 0)
    assert (examination.of(wrap(Linear(w), nb_classes=2)).held == (reach > examination.eps)).all()


def test_the_held_out_attack_tries_the_runners_up_and_sees_through_noise():
    # Class 1 is second but out of reach. Class 2 is third and within it.
    head = nn.Linear(4, 3)
    head.load_state_dict({"weight": torch.tensor([0.0, 0, 20]).repeat(4, 1).T, "bias": torch.tensor([0.0, -1, -42])})
    model = wrap(nn.Sequential(nn.Flatten(), head), (1, 2, 2), 3)
    examination = Examination(np.full((8, 1, 2, 2), 0.5, np.float32), np.zeros(8, int), 0.1, np.inf, 8, 0)
    for defences in None, SmallNoise(0.02):
        result = examination.of(model.with_defences(defences))
        assert result.clean_accuracy > 0.9 and result.robust_accuracy == 0
    assert "averaging 10 gradients" in examination.described(model.with_defences(SmallNoise()))


@pytest.mark.parametrize(("method", "norm", "eps"), [("fast", "inf", 8), ("trades", 2, 60), ("fare", "inf", 8)])
def test_examples_keep_to_the_radius_and_range_with_channels_last(method, norm, eps, one_check):
    seen = []

    class ChannelsLast(nn.Module):
        def forward(self, x):
            if self.training:
                seen.append(x.detach().flatten(1))
            return x.movedim(3, 1) / 255

    x = (images(10).round() * 255).transpose(0, 2, 3, 1)
    model = wrap(nn.Sequential(ChannelsLast(), tiny_cnn()), (16, 16, 3), channels_first=False, clip_values=(0, 255))
    result = finetune(model, x, np.arange(10) % 5, eps=eps, norm=norm, method=method, nb_epochs=2, verbose=False)
    training = torch.from_numpy(np.delete(x, result.held_out, 0)).flatten(1)
    distances = torch.cdist(torch.cat(seen).double(), training.double(), float(norm)).amin(1)
    assert eps / 2 < distances.max() <= eps * 1.001 and torch.cat(seen).min() >= 0 and torch.cat(seen).max() <= 255
    assert model.model.plain[1][1].num_batches_tracked == result.kept_step


def outcome(robust, clean=90):
    records = {"label": np.arange(100) % 2, "clean_correct": np.arange(100) < clean, "held": np.arange(100) < robust}
    return Evaluation(records, Ball(0.1), 1)


@pytest.mark.parametrize(
    ("results", "kept", "collapsed"),
    [
        ([(20,), (40,), (39,)], 3, False),
        ([(20,), (40,), (30,)], 2, False),
        ([(40,), (39,), (38,), (37,)], 2, False),
        ([(20,), (40,), (2,)], 2, True),
        ([(50, 50), (20,), (50, 50)], 2, False),
    ],
    ids=["noise", "a fall", "a creeping fall", "a collapse", "one answer for all"],
)
def test_which_weights_are_kept(results, kept, collapsed):
    model, watch = wrap(tiny_cnn()), Watch({})
    for step, result in enumerate(results, 1):
        watch.note(model, step, outcome(*result))
    assert (watch.kept_step, watch.collapsed) == (kept, collapsed)


def test_a_model_that_hides_its_gradient_is_not_called_robust(capsys, one_check):
    class Rounded(nn.Module):
        def forward(self, x):
            return (x * 16).round() / 16

    model = wrap(nn.Sequential(Rounded(), copy.deepcopy(trained("mlp").model.plain)), (1, 8, 8), 10)
    finetune(model, X[:64], Y[:64], eps=0.3, held_out=16)
    printed = capsys.readouterr().out
    assert printed.count("void: ") == 2 and "before training is void" in printed and "clearly rise" not in printed
    with pytest.warns(EvaluationWarning, match=r"void\. The gradient is exactly zero"):
        finetune(model, X[:64], Y[:64], eps=0.3, held_out=16, verbose=False)


def test_a_collapse_stops_training_for_good_and_the_best_weights_return(monkeypatch, tmp_path):
    step, weights = Hardener.step, []

    def spoiling(self, x, labels, number):
        loss = step(self, x, labels, number)
        if number == 7:
            with torch.no_grad():
                model.model.plain[-1].weight.neg_()
        weights.append(copied_weights(model))
        return loss

    monkeypatch.setattr(Hardener, "step", spoiling)
    for _ in "first", "resumed":
        model = copy.deepcopy(trained("mlp"))
        with pytest.warns(EvaluationWarning, match="collapsed to .* at step 10 of 20"):
            result = finetune(model, X[:384], Y[:384], eps=0.1, nb_epochs=4, held_out=64, checkpoint=tmp_path / "c.pt")
        assert result.collapsed and len(result) == 2 and len(weights) == 10
        assert result.kept_step in (2, 5) and same(weights[result.kept_step - 1], model.model.state_dict())


def test_training_that_only_harms_leaves_the_starting_weights():
    model = copy.deepcopy(trained("mlp"))
    with pytest.warns(EvaluationWarning, match="starting weights are kept"):
        result = finetune(model, X[:128], Y[:128], eps=0.05, learning_rate=50, held_out=64, verbose=False)
    assert result.kept_step == 0 and same(trained("mlp").model.state_dict(), model.model.state_dict())


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: wrap(tiny_vit(depth=1), defences=[PatchDrop(0.2), SmallNoise(0.05)]), {"augment": True}),
        (lambda: wrap(tiny_cnn(), precision="float16"), {"method": "trades", "eps": np.float32(0.01)}),
        (lambda: wrap(tiny_cnn(), precision="bfloat16"), {"y": None, "max_images": np.int64(18)}),
    ],
    ids=["defences", "trades", "fare"],
)
@pytest.mark.filterwarnings("ignore:The robust accuracy on the held-out images is void")
def test_resumes_bit_for_bit_even_on_the_interrupted_model(make, options, monkeypatch, tmp_path):
    settings = {"y": np.arange(20) % 5, "eps": 0.01, "nb_epochs": 2, "batch_size": 6, "held_out": 6, "verbose": False}
    settings |= options
    monkeypatch.setattr("art_vit.training.watch._STEPS", 1)
    monkeypatch.setattr("art_vit.training.hardening.QUICK", Effort(runs=1, draws=2))
    monkeypatch.setattr(Examination.of, "__defaults__", (Effort(runs=1, draws=2),))
    unbroken, broken, step = make(), make(), Hardener.step
    expected = finetune(unbroken, images(20), checkpoint=tmp_path / "unbroken.pt", **settings)

    def interrupted(self, x, labels, number):
        loss = step(self, x, labels, number)
        if number == 3:
            raise KeyboardInterrupt
        return loss

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Hardener, "step", interrupted)
        finetune(broken, images(20), checkpoint=tmp_path / "broken.pt", **settings)
    result = finetune(broken, images(20), checkpoint=tmp_path / "broken.pt", **settings)
    assert (
        result == expected and result.checks == expected.checks and (result.before.held == expected.before.held).all()
    )
    assert same(unbroken.model.state_dict(), broken.model.state_dict())
    first, second = (torch.load(tmp_path / name) for name in ("unbroken.pt", "broken.pt"))
    assert same(first["model"], second["model"]) and same(first["watch"]["kept"], second["watch"]["kept"])
    assert not same(first["model"], first["watch"]["start"])


def test_plain_and_adversarial_checkpoints_do_not_mix(tmp_path, one_check):
    model = wrap(digit_model("mlp"), (1, 8, 8), 10)
    for name, made, resumed in ("plain", {}, {"eps": 0.1}), ("hardened", {"eps": 0.1}, {}):
        finetune(model, X[:10], Y[:10], checkpoint=tmp_path / name, verbose=False, **made)
        with pytest.raises(ValueError, match=r"made with other .*eps"):
            finetune(model, X[:10], Y[:10], checkpoint=tmp_path / name, **resumed)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({name: 2}, f"`{name}` belongs to adv") for name in ("norm", "method", "attack_steps", "trades_weight")),
        ({"held_out": 2}, "Give the radius"),
        ({"y": None}, "needs labels"),
        ({"eps": 8}, "Did you mean 8/255"),
        ({"eps": 0}, "above 0"),
        ({"eps": 0.1, "norm": 1}, "`norm` must be"),
        ({"eps": 0.1, "method": "TRADE"}, "Did you mean 'trades'"),
        ({"eps": 0.1, "method": "fast", "trades_weight": 3}, "belongs to the method"),
        ({"eps": 0.1, "method": "trades", "y": None}, "needs labels"),
        ({"eps": 0.1, "y": None, "last_blocks": 0}, "before the head"),
        ({"eps": 0.1, "max_images": 4, "held_out": 4}, "none to train on"),
        ({"last_blocks": 1}, "blocks are not known"),
        ({"max_images": 0}, "`max_images` must be"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        finetune(wrap(tiny_cnn()), images(), **{"y": np.arange(6) % 5, **options})
