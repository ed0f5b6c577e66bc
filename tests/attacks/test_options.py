"""Every option of an attack takes effect or is refused, and means the same in any pixel range."""

import inspect

import numpy as np
import pytest
import torch
from catalogue import ATTACKS, SHAPE, cnn
from tiny import Linear, images, wrap
from torch import nn

from art_vit import attacks
from art_vit.attacks import white_box
from art_vit.attacks.adapters.stock import declaration_of
from art_vit.defences import SmallNoise
from art_vit.estimators import Ensemble, GradientAveraging

pytestmark = pytest.mark.filterwarnings("ignore:.*found no adversarial point")

W = np.random.default_rng(0).normal(size=SHAPE).astype(np.float32)
X, Y = images(3, SHAPE, low=0.495, high=0.505), np.zeros(3, int)
PRESETS = {
    name: lambda model, name=name, **changes: white_box(name, model, "imagenet", verbose=False, **changes)
    for name in ("FGSM", "MIM", "PGD", "APGD", "CW")
}
OURS = [
    "ARC",
    "AutoSAGA",
    "BalancedSAGA",
    "Race",
    "SAGA",
    "Boundary",
    "GeoDA",
    "HopSkipJump",
    "NES",
    "RayS",
    "SimBA",
    "Square",
]
MAKERS = {**{name: ATTACKS[name] for name in (*OURS, "TorchAttack")}, **PRESETS}


def test_an_attack_tells_whether_it_is_set_up_for_a_random_model():
    noisy = cnn(defences=SmallNoise(0.1))
    aware = [
        attacks.BalancedSAGA(noisy, nb_draws=2),
        attacks.BalancedSAGA(Ensemble([cnn(), cnn()])),
        white_box("PGD", GradientAveraging(noisy, 2), 0.1),
        attacks.ScoreRegression(noisy),
    ]
    unaware = [attacks.BalancedSAGA(noisy), white_box("PGD", Ensemble([cnn(), cnn()]), 0.1), attacks.Square(noisy)]
    assert [declaration_of(each).allows_for_noise(each) for each in aware + unaware] == [True] * 4 + [False] * 3


def linear(offset=3.0, low=0.0, high=1.0):
    """The same model, whatever the units of its images."""
    return wrap(Linear(W, offset), SHAPE, 2, clip_values=(low, high), preprocessing=(low, high - low))


def generate(attack, x=X, y=Y, **options):
    np.random.seed(0)
    return attack.generate(x, y, **options)


@pytest.mark.parametrize("name", [name for name in MAKERS if name not in ("Boundary", "GeoDA", "HopSkipJump")])
def test_defaults_and_presets_scale_with_the_range(name):
    expected = generate(MAKERS[name](linear()))
    found = generate(MAKERS[name](linear(high=255.0)), X * 255) / 255
    assert np.abs(expected - X).max() > 0.005 and np.isclose(found, expected, atol=1e-4).mean() > 0.99


def test_a_papers_settings_scale_once_and_a_given_radius_does_not():
    model = linear(high=255.0)
    attack = attacks.NES.preset("gu2023", model)
    attack.set_params(tile=2)
    assert (attack.eps, attack.sigma) == pytest.approx((12.75, 0.255))
    assert attacks.AutoAttack(model).eps == pytest.approx(8) and attacks.Square(model, eps=8 / 255).eps == 8 / 255


@pytest.mark.parametrize("name", [*MAKERS, "targeted APGD", "AutoAttack", "StockGeoDA"])
def test_a_mask_is_obeyed_or_refused_as_declared(name):
    model, mask = linear(), np.random.default_rng(1).random(X.shape) < 0.6
    attack = PRESETS["APGD"](model, targeted=True) if name == "targeted APGD" else {**ATTACKS, **PRESETS}[name](model)
    with pytest.raises(ValueError, match="does not take `nonsense`"):
        attack.generate(X, Y, nonsense=1)
    if not declaration_of(attack).takes_mask:
        with pytest.raises(ValueError, match="`mask`"):
            attack.generate(X, Y, mask=mask)
        return
    attack.set_params(batch_size=2)
    x_adv = generate(attack, mask=mask)
    assert not ((x_adv - X) * ~mask).any() and (model.predict(x_adv)[:, 1] > model.predict(X)[:, 1]).all()
    with pytest.raises(ValueError, match="`mask` has shape"):
        attack.generate(X, Y, mask=np.ones(5))


@pytest.mark.parametrize("kind", [attacks.SAGA, attacks.BalancedSAGA, attacks.AutoSAGA, attacks.ARC])
def test_a_masked_ensemble_attack_reaches_the_optimum_of_the_free_pixels(kind):
    mask = np.random.default_rng(1).random(SHAPE) < 0.5
    x_adv = kind(linear(10.0), 0.03, verbose=False).generate(X, Y, mask=mask)
    np.testing.assert_allclose(x_adv, X + 0.03 * np.sign(W) * mask, atol=1e-6)


@pytest.mark.parametrize("name", MAKERS)
def test_every_spelling_of_a_norm_is_one_attack_or_one_refusal(name):
    short = {"max_iter": 3} if name in ("MIM", "PGD", "APGD") else {}
    for order, spellings in (2, (2, "L2")), (np.inf, (np.inf, "Linf")):
        if order in declaration_of(MAKERS[name](linear())).norms:
            first, second = (generate(MAKERS[name](linear(), norm=norm, **short)) for norm in spellings)
            np.testing.assert_array_equal(first, second)
            continue
        for norm in spellings:
            with pytest.raises(ValueError, match="`norm` must be"):
                MAKERS[name](linear(), norm=norm)


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_follows_a_new_radius(name):
    attack = PRESETS[name](linear(10.0))
    attack.set_params(eps=0.2)
    np.testing.assert_array_equal(generate(attack), generate(white_box(name, linear(10.0), 0.2, verbose=False)))
    assert attack.eps == 0.2


def test_a_bridged_attack_takes_new_settings_and_survives_bad_ones():
    attack = attacks.AutoAttack(cnn())
    attack.set_params(eps=0.5, norm=2, version="rand")
    with pytest.raises(ValueError, match="`version`"):
        attack.set_params(eps=0.1, version="plus")
    assert (attack.eps, attack.norm, attack.options["eps"], attack.declaration.draws(attack)) == (0.5, "L2", 0.5, 20)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda m: white_box("FGSM", m, 0.1, max_iter=5), "`max_iter` can only be 1"),
        (lambda m: white_box("FGSM", m, 0.1, eps_step=0.01), "`eps_step`"),
        (lambda m: white_box("APGD", m, 0.1, loss="dlr"), "at least 3 classes"),
        (lambda m: white_box("APGD", m, 0.1, targeted=True, loss_type="difference_logits_ratio"), "at least 3"),
        (lambda m: white_box("PGD", m, 0.1, max_iter=10**30), "at most 1,000,000,000"),
        (lambda m: attacks.TorchAttack(m, "APGDT"), "at least 4 classes"),
        (lambda m: attacks.TorchAttack(m, "UPGD", loss="dlr"), "at least 3 classes"),
        (lambda m: attacks.TorchAttack(m, "FAB", n_classes=10), "`n_classes`"),
        (lambda m: attacks.TorchAttack(m, "FAB", norm=1), "no L1 version"),
        (lambda m: attacks.TorchAttack(m, "OnePixel", norm=2), "takes no `norm`"),
        (lambda m: attacks.NES(m, reread=False), "`reread`"),
        (lambda m: attacks.SimBA(m, order="diag"), "`order`"),
        (lambda m: attacks.SimBA(m, attack="px", freq_dim=8), "`freq_dim`"),
        (lambda m: attacks.RayS(m, channels_first=False), "`channels_first`"),
        (lambda m: attacks.Square(m, max_queries=10**30), "at most 1,000,000,000"),
        (lambda m: attacks.ARC(m, targeted=True, nb_rivals=4), "`nb_rivals`"),
    ],
)
def test_an_option_that_cannot_take_effect_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make(linear())


def test_an_option_that_restates_the_attack_is_taken():
    np.testing.assert_array_equal(*(generate(PRESETS["FGSM"](linear(), **same)) for same in ({}, {"max_iter": 1})))
    np.testing.assert_array_equal(*(generate(ATTACKS["NES"](linear(), **same)) for same in ({}, {"reread": True})))


def test_stock_geoda_plans_a_new_budget():
    attack = attacks.StockGeoDA(linear(), max_iter=300)
    attack.set_params(max_iter=3000, norm="L2")
    assert attack.q_opt_iter == attacks.StockGeoDA(linear(), max_iter=3000).q_opt_iter and attack.norm == 2


@pytest.mark.parametrize("name", ["FGSM", "PGD", "CW"])
def test_one_logit_with_a_binary_loss_is_attacked_as_two(name):
    single = nn.Sequential(Linear(W, 3.0), nn.Linear(2, 1, bias=False))
    single[1].weight.data = torch.tensor([[0.0, 1.0]])
    model = wrap(single, SHAPE, 2, loss=nn.BCEWithLogitsLoss())
    np.testing.assert_allclose(generate(PRESETS[name](model)), generate(PRESETS[name](linear())), atol=1e-5)


def test_an_l0_attack_changes_one_pixel():
    x_adv = generate(attacks.TorchAttack(linear(0.3), "OnePixel", steps=2, verbose=False))
    assert ((x_adv != X).any(1).sum((1, 2)) == 1).all()


@pytest.mark.parametrize("name", MAKERS)
def test_the_callers_grad_mode_changes_nothing(name):
    short = {"max_iter": 3} if name in ("MIM", "PGD", "APGD", "CW") else {}
    model = linear(0.5)
    expected = generate(MAKERS[name](model, **short))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            np.testing.assert_array_equal(generate(MAKERS[name](model, **short)), expected)


@pytest.mark.parametrize(("name", "options"), [("CW", {"c": 10}), ("UPGD", {"loss": "margin"})])
def test_no_matrix_of_classes_by_classes_is_made(name, options, monkeypatch):
    monkeypatch.delattr(torch, "eye")
    model = nn.Sequential(Linear(W, 0.5))
    x_adv = attacks.TorchAttack(wrap(model, SHAPE, 2), name, verbose=False, **options).generate(X, Y)
    assert (model(torch.tensor(x_adv)).argmax(1) == 1).all() and model[0].w.grad is None


def test_attention_that_no_member_has_is_refused():
    with pytest.raises(ValueError, match="no member has attention"):
        attacks.SAGA(cnn(), attention="rollout")


@pytest.mark.parametrize(
    ("kind", "positional"),
    [
        (attacks.Race, ["eps", "max_iter"]),
        (attacks.MEF, ["eps", "max_iter"]),
        (attacks.PatchTransfer, ["sticker", "max_iter"]),
        (attacks.LabelPatch, ["sticker"]),
        (attacks.GFCS, ["surrogates"]),
        (attacks.Square, []),
    ],
)
def test_the_signature_shows_every_setting_and_which_go_by_position(kind, positional):
    arguments = inspect.signature(kind).parameters
    assert set(arguments) == {"estimator", *kind.attack_params}
    assert [name for name, each in arguments.items() if each.kind != each.KEYWORD_ONLY] == ["estimator", *positional]


@pytest.mark.parametrize("kind", [attacks.HopSkipJump, attacks.SimBA])
def test_arts_name_for_the_estimator_is_taken_and_other_keywords_are_refused(kind):
    model = linear()
    assert kind(classifier=model).estimator is model
    with pytest.raises(TypeError, match="unexpected keyword argument 'eps'"):
        kind(model, eps=0.1)
