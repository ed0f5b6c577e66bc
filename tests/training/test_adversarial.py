import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from art.attacks.evasion import ProjectedGradientDescent
from tiny import Linear, digit_model, digits, images, tiny_cnn, tiny_vit, trained, wrap
from torch import nn

from art_vit import audit, evaluate, finetune
from art_vit.defences import PatchDrop, SmallNoise
from art_vit.estimators.training import Trainer
from art_vit.evaluation import EvaluationWarning
from art_vit.evaluation.worst_case import ThreatFigure
from art_vit.threats import Ball
from art_vit.training import TrainingFailed
from art_vit.training.hardening import Hardener
from art_vit.training.loop import EFFORT, Training
from art_vit.training.losses import Losses
from art_vit.training.optimizers import Muon
from art_vit.training.parts import copied_weights, reading_features
from art_vit.training.results import Comparison
from art_vit.training.settings import Settings
from art_vit.training.watch import Check, Watch, has_collapsed, has_forgotten

X, Y, TEST_X, TEST_Y = digits()
QUIET = {"batch_size": 16, "seed": 0, "verbose": False}


def under_arts_pgd(model, eps, norm):
    attack = ProjectedGradientDescent(model, norm, eps, eps / 4, max_iter=8, batch_size=400, verbose=False)
    return evaluate(model, attack, TEST_X, TEST_Y, seed=0)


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
def test_the_model_withstands_another_attack_on_other_images(options, gain, capsys):
    model, ball = copy.deepcopy(trained("mlp")), (options["eps"], options.get("norm", np.inf))
    before = under_arts_pgd(model, *ball)
    result = finetune(model, X, Y, nb_epochs=5, held_out=32, **options)
    after, printed = under_arts_pgd(model, *ball), capsys.readouterr().out
    assert after.robust_accuracy > before.robust_accuracy + gain and after.clean_accuracy > 0.75
    assert len(result) == 5 and pickle.loads(pickle.dumps(result)).checks == result.checks
    assert "32 held-out images, under white-box attacks" in printed
    for name, weights in ("Before", trained("mlp")), ("After", model):
        right = weights.predict(X[result.held_out]).argmax(1) == Y[result.held_out]
        assert f"{name:8}{right.mean():.1%}" in printed
        eights = next(line for line in printed.splitlines() if line.startswith("class 8")).split()
        assert eights[3 if name == "Before" else 5] == f"{right[Y[result.held_out] == 8].mean():.0%}"


def test_fare_needs_no_labels_and_leaves_the_head(capsys):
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
    losses = Losses(Trainer(model, torch.optim.SGD(module.parameters())), Ball(0.1), 1)
    monkeypatch.setattr(Losses, "examples", lambda *_: attacked)
    monkeypatch.setattr(Losses, "misclassified", lambda *_: (attacked, labels))
    p, q = module(x).softmax(1), module(attacked).softmax(1)
    trades = F.nll_loss(p.log(), labels) + 2.5 * (p * (p / q).log()).sum(1).mean()
    original, moved = (module.forward_features(batch)[:, 0] for batch in (x, attacked))
    with reading_features(model) as features:
        fare = losses.fare(x, original, features)
    torch.testing.assert_close(losses.trades(x, labels, 2.5), trades)
    torch.testing.assert_close(losses.fast(x, labels, 0)[0], F.nll_loss(q.log(), labels))
    torch.testing.assert_close(losses.fast(x, labels, 0.7)[0], ((1 - q[range(6), labels] ** 0.7) / 0.7).mean())
    handicapped = q * torch.tensor([1, 1, 1, 1, 0.5])
    p_true = handicapped[range(6), labels] / handicapped.sum(1)
    offsets = torch.tensor([0, 0, 0, 0, -0.693147])
    torch.testing.assert_close(losses.fast(x, labels, 1, offsets)[0], (1 - p_true).mean())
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
    model, ball = wrap(Linear(w), nb_classes=2), Ball(float(np.median(reach)), norm)
    labels = (score > 0).astype(int)
    training = Training(model, x, labels, Settings(eps=ball.eps, norm=norm, batch_size=16), verbose=False)
    figures = training.compared(copied_weights(model), x, labels)
    assert (figures.after.held == (reach > ball.eps)).all()


def test_the_held_out_figure_is_the_audits_worst_case():
    model = copy.deepcopy(trained("mlp")).with_defences(SmallNoise(0.05))
    result = finetune(model, X[:60], Y[:60], eps=0.1, nb_epochs=1, **QUIET)
    x, y = X[result.held_out], Y[result.held_out]
    found = audit(model, x, y, eps=0.1, threat_models=["white_box"], every_attack=False, **EFFORT, **QUIET)
    assert result.after.held.any() and (result.after.held == found["white_box"].worst_case.held).all()


@pytest.mark.parametrize(("method", "norm", "eps"), [("fast", "inf", 8), ("trades", 2, 60), ("fare", "inf", 8)])
def test_examples_keep_to_the_radius_and_range_with_channels_last(method, norm, eps):
    seen = []

    class ChannelsLast(nn.Module):
        def forward(self, x):
            if self.training:
                seen.append(x.detach().flatten(1))
            return x.movedim(3, 1) / 255

    x = (images(10).round() * 255).transpose(0, 2, 3, 1)
    model = wrap(nn.Sequential(ChannelsLast(), tiny_cnn()), (16, 16, 3), channels_first=False, clip_values=(0, 255))
    result = finetune(
        model, x, np.arange(10) % 5, eps=eps, norm=norm, method=method, nb_epochs=2, augment=False, verbose=False
    )
    training = torch.from_numpy(np.delete(x, result.held_out, 0)).flatten(1)
    distances = torch.cdist(torch.cat(seen).double(), training.double(), float(norm)).amin(1)
    assert eps / 2 < distances.max() <= eps * 1.001 and torch.cat(seen).min() >= 0 and torch.cat(seen).max() <= 255
    assert model.model.plain[1][1].num_batches_tracked == result.kept_step


def outcome(robust, clean=90):
    records = {"label": np.arange(100) % 2, "clean_correct": np.arange(100) < clean, "held": np.arange(100) < robust}
    return ThreatFigure(records, Ball(0.1), 1)


@pytest.mark.parametrize(("left", "expected", "is_collapse"), [(5, 0.6, True), (35, 0.6, False), (0, 0.15, False)])
def test_what_counts_as_a_collapse(left, expected, is_collapse):
    assert has_collapsed(outcome(left), expected) == is_collapse


def test_a_model_that_still_gains_is_not_held_to_the_short_attack():
    assert Watch({}, {}).expected(0.04, in_training=0.6) == 0
    watch = Watch({}, {}, kept_step=30, checks=[Check(30, 0.7, 0.04)])
    assert watch.expected(0.12, in_training=0.6) == 0 and watch.expected(0.02, in_training=0.6) == 0.6
    assert replace(watch, nb_collapses=2).expected(0.02, in_training=0.6) == 0


def test_one_answer_for_all_counts_as_a_collapse_unless_the_model_knew_no_more():
    assert has_forgotten(outcome(50, clean=50), np.arange(100) < 90)
    assert not has_forgotten(outcome(50, clean=50), np.arange(100) < 52)
    assert not has_forgotten(outcome(50, clean=70), np.arange(100) < 90)


@pytest.mark.parametrize(("nb_held", "is_clear"), [(2, False), (12, True)])
def test_a_few_lucky_images_are_no_clear_rise(nb_held, is_clear):
    assert ("did not clearly rise" not in Comparison(outcome(0), outcome(nb_held)).described(None)) == is_clear


def test_a_model_that_hides_its_gradient_is_not_called_robust():
    class Rounded(nn.Module):
        def forward(self, x):
            return (x * 16).round() / 16

    model = wrap(nn.Sequential(Rounded(), copy.deepcopy(trained("mlp").model.plain)), (1, 8, 8), 10)
    result = finetune(model, X[:64], Y[:64], eps=0.3, nb_epochs=1, held_out=16, verbose=False)
    assert result.after.clean_accuracy > 0.7 and (result.after.void or result.after.robust_accuracy < 0.1)


def test_a_void_figure_is_marked_and_is_no_rise():
    printed = Comparison(outcome(0), replace(outcome(80), void=["The gradient is zero."])).described(None)
    assert "void: 80.0%" in printed and "0% to void" in printed and "The gradient is zero." in printed


def spoil(monkeypatch, model, most_attack_steps):
    """Wreck the model in step 30 of training, unless the attack is stronger. Return each step, with its weights."""
    step, taken = Hardener.step, []

    def spoiling(self, x, labels, number):
        start = copied_weights(model)
        loss = step(self, x, labels, number)
        if number == 30 and self.attack_steps <= most_attack_steps:
            with torch.no_grad():
                model.model.plain[-1].weight.neg_()
        taken.append((number, self.attack_steps, start))
        return loss

    monkeypatch.setattr(Hardener, "step", spoiling)
    monkeypatch.setattr("art_vit.training.hardening._LEAST_STEPS_BETWEEN_CHECKS", 20)
    return taken


TWO_CHECKS = {"eps": 0.1, "nb_epochs": 4, "batch_size": 16, "held_out": 16, "attack_steps": 1}


def test_after_a_collapse_training_goes_back_and_on_with_a_stronger_attack(monkeypatch, capsys):
    model = copy.deepcopy(trained("mlp"))
    taken = spoil(monkeypatch, model, most_attack_steps=1)
    result = finetune(model, X[:176], Y[:176], **TWO_CHECKS)
    assert [each[:2] for each in taken] == [(i, 1) for i in range(40)] + [(i, 3) for i in range(20, 40)]
    assert same(taken[20][2], taken[40][2]) and "goes back to step 20" in capsys.readouterr().out
    assert (len(result), result.kept_step, result.collapsed) == (4, 40, False) and result.after.clean_accuracy > 0.7


def test_training_that_keeps_collapsing_stops_for_good_at_the_last_sound_weights(monkeypatch, tmp_path):
    model = copy.deepcopy(trained("mlp"))
    taken = spoil(monkeypatch, model, most_attack_steps=9)
    for _ in "first", "resumed":
        with pytest.warns(EvaluationWarning, match="weights of step 20 of 40"):
            result = finetune(model, X[:176], Y[:176], checkpoint=tmp_path / "c.pt", **TWO_CHECKS)
        assert result.collapsed and len(taken) == 80 and same(taken[20][2], model.model.state_dict())


@pytest.mark.parametrize("learning_rate", [5, 50, 1e30])
def test_training_that_only_harms_fails_and_leaves_the_starting_weights(learning_rate, tmp_path):
    model, path = copy.deepcopy(trained("mlp")), tmp_path / "c.pt"
    with pytest.raises(TrainingFailed, match="Lower `learning_rate`"):
        finetune(model, X[:128], Y[:128], eps=0.05, nb_epochs=1, learning_rate=learning_rate, checkpoint=path)
    assert same(trained("mlp").model.state_dict(), model.model.state_dict()) and not path.exists()


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: wrap(tiny_vit(depth=1), defences=[PatchDrop(0.2), SmallNoise(0.05)]), {"augment": True}),
        (lambda: wrap(tiny_cnn(), precision="float16"), {"method": "trades", "eps": np.float32(0.01)}),
        (lambda: wrap(tiny_cnn(), precision="bfloat16"), {"y": None, "max_images": np.int64(18)}),
    ],
    ids=["defences", "trades", "fare"],
)
@pytest.mark.filterwarnings("ignore:This figure is void")
def test_resumes_bit_for_bit_even_on_the_interrupted_model(make, options, monkeypatch, tmp_path):
    settings = {"y": np.arange(20) % 5, "eps": 0.01, "nb_epochs": 2, "batch_size": 6, "held_out": 6, "verbose": False}
    settings |= options
    monkeypatch.setattr("art_vit.training.loop.EFFORT", {"max_iter": 1, "nb_gradients": 1, "max_queries": 2})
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


def test_plain_and_adversarial_checkpoints_do_not_mix(tmp_path):
    model = wrap(digit_model("mlp"), (1, 8, 8), 10)
    for name, made, resumed in ("plain", {}, {"eps": 0.1}), ("hardened", {"eps": 0.1}, {}):
        finetune(model, X[:10], Y[:10], checkpoint=tmp_path / name, nb_epochs=1, verbose=False, **made)
        with pytest.raises(ValueError, match=r"made with other .*eps"):
            finetune(model, X[:10], Y[:10], checkpoint=tmp_path / name, nb_epochs=1, **resumed)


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
