import numpy as np
import pytest
from art.attacks import evasion
from endpoints import flaky

from art_vit import RemoteClassifier, audit, evaluate
from art_vit.attacks import RayS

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
