import numpy as np
import pytest
import torch
import torchattacks
from tiny import Linear, all_right, images, trained, wrap

from art_vit import evaluate
from art_vit.attacks import AutoAttack, TorchAttack, white_box
from art_vit.attacks.adapters.auto_attack import auto_attack
from art_vit.defences import SmallNoise

SHAPE = (1, 8, 8)
W = np.random.default_rng(0).normal(size=SHAPE).astype(np.float32)
X, Y = np.full((2, *SHAPE), 0.5, np.float32), np.zeros(2, int)


@pytest.mark.filterwarnings("ignore::art_vit.evaluation.EvaluationWarning")
@pytest.mark.parametrize("name", ["FGSM", "MIM", "PGD", "APGD", "CW"])
@pytest.mark.parametrize("targeted", [False, True])
def test_presets_are_tight_on_a_linear_model(name, targeted):
    if targeted and name == "CW":
        with pytest.raises(ValueError, match="Use PGD"):
            white_box(name, trained("mlp"), "cifar", targeted=True)
        return
    reach = 0.031 * np.abs(W).sum()
    for share, expected in (0.7 if name == "CW" else 0.98, 0), (1.02, 1):
        model = wrap(Linear(W, share * reach), SHAPE, 2)
        attack = white_box(name, model, "cifar", targeted=targeted, verbose=False)
        result = evaluate(model, attack, X, Y, targets=Y + 1 if targeted else None, draws=1, seed=0)
        assert (result.eps, result.robust_accuracy) == (0.031, expected)


def test_the_bridge_equals_torchattacks_on_the_bare_module():
    plain = trained("mlp")
    x, y = all_right([plain], 8)
    direct = torchattacks.BIM(plain.model.plain, eps=0.1, alpha=0.03, steps=4)
    direct.get_logits = lambda images: plain.model.plain((images - 0.3) / 0.4)
    expected = direct(torch.tensor(x), torch.tensor(y)).numpy()
    plain.model.plain.zero_grad()
    np.testing.assert_allclose(
        TorchAttack(plain, "BIM", eps=0.1, alpha=0.03, steps=4, verbose=False).generate(x, y), expected, atol=1e-6
    )
    bytes_last = wrap(
        plain.model.plain, (8, 8, 1), 10, channels_first=False, clip_values=(0, 255), preprocessing=(76.5, 102.0)
    )
    attack = TorchAttack(bytes_last, torchattacks.BIM, eps=25.5, alpha=7.65, steps=4, verbose=False)
    np.testing.assert_allclose(
        attack.generate(x.transpose(0, 2, 3, 1) * 255, y), expected.transpose(0, 2, 3, 1) * 255, atol=1e-3
    )
    assert attack.eps == pytest.approx(25.5)


def test_torchattacks_cw_works_on_negative_logits():
    model = wrap(Linear(W, 0.1), SHAPE, 2)
    x_adv = TorchAttack(model, "CW", c=10, kappa=0.01, verbose=False).generate(X, Y)
    assert (model.predict(x_adv).argmax(1) == 1).all()


def test_reseeding_by_torchattacks_replays_no_defence():
    seen, model = [], Linear(W, 50.0)
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach().numpy().tobytes()))
    attack = TorchAttack(
        wrap(model, SHAPE, 2, defences=[SmallNoise(0.1)]), "Square", n_queries=5, seed=0, verbose=False
    )
    state = torch.get_rng_state()
    attack.generate(X, Y), attack.generate(X, Y)
    assert len(set(seen)) == len(seen) > 10 and torch.equal(state, torch.get_rng_state())


def test_auto_attack_has_the_references_settings():
    standard, rand = (auto_attack(Linear(W), 0.1, "Linf", version, 10, 0).attacks for version in ("standard", "rand"))
    assert [type(part).__name__ for part in standard] == ["APGD", "APGDT", "FAB", "Square"]
    assert [part.steps for part in standard[:3] + rand] == [100] * 5 and standard[3].n_queries == 5000
    assert standard[1].n_target_classes == standard[2].n_target_classes == 9 and standard[2].multi_targeted
    assert [(part.loss, part.eot_iter) for part in rand] == [("ce", 20), ("dlr", 20)]


def test_auto_attack_finds_a_linear_models_exact_robust_accuracy():
    torch.manual_seed(0)
    model, x = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 4)), images(30, SHAPE, low=0.2, high=0.8)
    classifier = wrap(model, SHAPE, 4)
    logits, weights = classifier.predict(x), model[1].weight.detach().numpy()
    y = logits.argmax(1)
    gaps = (logits.max(1, keepdims=True) - logits) / (np.abs(weights[y, None] - weights).sum(2) + 1e-12)
    distance = np.sort(gaps)[:, 1]
    eps = np.sort(distance)[-3:-1].mean()
    np.testing.assert_array_equal(
        evaluate(classifier, AutoAttack(classifier, eps, verbose=False), x, y, draws=1).held, distance > eps
    )


def test_the_rand_version_breaks_a_noisy_model():
    defended = trained("mlp").with_defences(SmallNoise(0.05))
    result = evaluate(
        defended, AutoAttack(defended, 0.25, version="rand", verbose=False), *all_right([trained("mlp")], 8), seed=0
    )
    assert result.robust_accuracy < 0.1


def test_bad_settings():
    for arguments, message in ({"attack": "PDG"}, "Did you mean"), ({"attack": "PGD", "max_iter": 3}, "max_iter"):
        with pytest.raises(ValueError, match=message):
            TorchAttack(trained("mlp"), **arguments)
    with pytest.raises(ValueError, match="255"):
        white_box("PGD", wrap(Linear(W), SHAPE, 2), 0.1).generate(np.full((1, *SHAPE), 200, np.float32))


def test_auto_attack_keeps_its_targeted_part_with_few_classes():
    x = torch.full((1, *SHAPE), 0.5)
    model = Linear(W, 0.099 * np.abs(W).sum())
    targeted = auto_attack(model, 0.1, "Linf", "standard", n_classes=2, seed=0).attacks[1]
    assert model(targeted(x, torch.zeros(1, dtype=torch.int64))).argmax() == 1


def test_torchattacks_default_step_reaches_a_large_radius():
    model = wrap(Linear(W / 100), SHAPE, 2)
    x_adv = TorchAttack(model, "PGD", eps=0.3, random_start=False, verbose=False).generate(X, Y)
    np.testing.assert_allclose(x_adv, X + 0.3 * np.sign(W), atol=1e-6)
