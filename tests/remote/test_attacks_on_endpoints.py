import numpy as np
import pytest
from art.attacks import evasion
from endpoints import flaky
from scipy.special import softmax
from tiny import all_right, trained

from art_vit import RemoteClassifier, audit, evaluate
from art_vit.attacks import NES, RayS, Square

pytestmark = pytest.mark.filterwarnings("ignore")
SHAPE, NAMES = (3, 4, 4), ["low", "high"]
WEIGHTS = np.random.default_rng(0).choice([-1, 1], SHAPE)


def at_distance(*levels):
    """Images of class 1 whose nearest image of class 0, in L∞, lies between so many grey levels and one more."""
    return np.stack([(128 + level * WEIGHTS) / 255 for level in levels]).astype(np.float32)


def probability(pixels):
    """Of class 1, for uint8 (..., C, H, W)."""
    return 1 / (1 + np.exp(-((pixels - 128.0) * WEIGHTS).mean((-3, -2, -1)) - 0.51))


def scores(pixels):
    high = probability(np.moveaxis(pixels, 3, 1))
    return np.stack([1 - high, high], axis=1)


def test_a_flaky_top_1_endpoint_is_evaluated_to_the_end(serve):
    server = serve(flaky(lambda request: NAMES[int(probability(request.pixels) > 0.5)]))
    remote = RemoteClassifier(server.url, SHAPE, NAMES)
    attack = RayS(remote, eps=30 / 255, max_queries=100, verbose=False)
    result = evaluate(remote, attack, at_distance(0, 40), np.ones(2, int), draws=1)
    assert result.records["held"].tolist() == [0, 1] and remote.answers == "labels"
    assert remote.calls == len(server.requests) and remote.failed_calls > 0


def test_an_audit_finds_the_known_optimum():
    remote, x = RemoteClassifier(scores, SHAPE, NAMES, max_batch=256), at_distance(3, 8)
    report = audit(
        remote, x, np.ones(2, int), eps=8 / 255, max_queries=100, threat_models=["queries"], seed=0, verbose=False
    )
    assert (report["queries"].worst_case.records["held"] > 0).tolist() == [False, True]


@pytest.mark.parametrize("name", ["SquareAttack", "HopSkipJump"])
def test_stock_attacks_run(name):
    remote, x = RemoteClassifier(scores, SHAPE, NAMES, max_batch=256), at_distance(0, 1)
    options = {"SquareAttack": {"eps": 8 / 255, "p_init": 0.2}, "HopSkipJump": {"max_iter": 3, "max_eval": 100}}[name]
    attack = getattr(evasion, name)(remote, norm=np.inf, verbose=False, **options)
    result = evaluate(remote, attack, x, np.ones(2, int), eps=32 / 255, draws=1, seed=0)
    assert result.robust_accuracy == 0 and (probability(np.rint(result.x_adv * 255)) < 0.5).all()


@pytest.mark.parametrize("kind", [Square, NES, RayS])
def test_rounding_costs_an_attack_little_beside_its_local_twin(kind):
    local = trained("mlp")
    x, y = all_right([local], 30)
    x = np.rint(x * 255) / np.float32(255)

    def top_3(pixels):
        rows = softmax(local.predict(np.moveaxis(pixels, 3, 1) / 255), axis=1)
        return np.where(rows >= np.sort(rows)[:, -3:-2], rows, 0)

    def fooled(estimator, levels):
        x_adv = kind(estimator, eps=levels / 255, max_queries=200, seed=0, verbose=False).generate(x, y)
        x_adv = np.rint(x_adv * 255) / 255
        assert np.abs(x_adv - x).max() < 30.01 / 255
        return (local.predict(x_adv).argmax(1) != y).sum()

    # The endpoint would round 30.7 levels up to 31, which is outside the radius.
    remote = RemoteClassifier(top_3, local.input_shape, nb_classes=10, max_batch=256)
    assert fooled(remote, 30.7) >= fooled(local, 30) - 2 > 3
