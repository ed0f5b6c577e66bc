import itertools
import math
import os
import sys

import numpy as np
import pytest
from endpoints import flaky, serving
from tiny import Linear

from art_vit import RemoteClassifier, assess
from art_vit.defences import SmallNoise
from art_vit.estimators import meter
from art_vit.estimators.remote import RemoteError

SETTINGS = {"eps": 8 / 255, "max_queries": 40, "max_iter": 4, "nb_gradients": 2, "draws": 3, "verbose": False}


class Service:
    """A top-1 function that counts its calls, and may break down."""

    def __init__(self, case, breaks_at=math.inf):
        self.case, self.breaks_at, self.calls = case, breaks_at, 0

    def __call__(self, images):
        self.calls += len(images)
        if self.calls > self.breaks_at:
            raise ConnectionError
        return [self.case.label_of(image.transpose(2, 0, 1)) for image in images]

    def classifier(self, max_batch=64, **settings):
        return RemoteClassifier(self, (1, 4, 4), ["cat", "dog"], retries=0, max_batch=max_batch, **settings)


def test_a_flaky_top_1_endpoint_is_assessed_to_the_end_and_every_call_is_counted(problem):
    case = problem(6, wrong=0)
    with serving(flaky(lambda request: [{"label": case.label_of(request.pixels), "score": 1.0}])) as server:
        model = RemoteClassifier(server.url, (1, 4, 4), ["cat", "dog"])
        result = assess(model, case.x, case.y, **SETTINGS)
    assert result.stopped is None and (result["labels"].held == case.is_robust[result.images]).all()
    assert result.calls == len(server.requests) and model.failed_calls > 0.25 * result.calls


@pytest.mark.parametrize("max_calls", [70, 500, 2500])
def test_an_image_that_a_limit_left_unattacked_counts_in_no_figure(problem, max_calls):
    case = problem(100, robust=0.3)
    service = Service(case)
    model = service.classifier(max_batch=1)
    result = assess(model, case.x, case.y, max_calls=max_calls, require="labels>=40%", **SETTINGS)
    assert result.calls == service.calls <= max_calls and model.max_calls is None
    assert result.stopped == "calls" and result.met is False and bool(len(result.images)) == (max_calls > 70)
    assert (result["labels"].held == case.is_robust[result.images]).all()


def test_the_limits_stop_a_local_model_in_the_middle_of_an_attack(problem, monkeypatch):
    case, module = problem(100), Linear(np.ones((1, 4, 4)))
    result = assess(case.model(module), case.x, case.y, max_calls=4000, **SETTINGS)
    assert result.stopped == "calls" and result.passes == module.seen <= 4000
    module.seen = 0
    monkeypatch.setattr(meter.time, "monotonic", lambda: 60.0 * (module.seen > 3000) + 1e-9)
    result = assess(case.model(module), case.x, case.y, max_minutes=0.5, **SETTINGS)
    assert result.stopped == "minutes" and module.seen < 3200 and math.isnan(result["labels"].robust_accuracy)


LABELS_ONLY = {**SETTINGS, "max_queries": 100, "threat_models": ["labels"], "draws": 1}


@pytest.mark.parametrize("limit", ["calls", "minutes"])
def test_a_limit_buys_nearly_as_many_images_as_it_pays_for(problem, monkeypatch, limit):
    case, budget = problem(128, robust=0.25, wrong=0.25), 2500
    whole = Service(case)
    assess(whole.classifier(), case.x, case.y, **LABELS_ONLY)
    finished = []
    for seed in range(4):
        service = Service(case)
        # Each image takes a second, which is far slower than the model seemed when it was first looked at.
        monkeypatch.setattr(meter.time, "monotonic", lambda service=service: float(service.calls))
        monkeypatch.setattr(meter.time, "perf_counter", lambda service=service: service.calls / 3)
        option = {"max_calls": budget} if limit == "calls" else {"max_minutes": budget / 60}
        result = assess(service.classifier(1), case.x, case.y, **option, **LABELS_ONLY, seed=seed)
        assert result.stopped == limit and (result["labels"].held == case.is_robust[result.images]).all()
        assert not any("too low" in text for text in result.warnings)
        finished.append(len(result.images))
    assert np.mean(finished) > 0.8 * budget / (whole.calls / 128)


def test_a_limit_favours_neither_the_images_that_fall_nor_those_that_stand(problem):
    """Over every order of five images, of which the limit pays for only some."""
    case, figures = problem(5, robust=0.4, wrong=0.6), []
    for robust_places in itertools.combinations(range(5), 2):
        rows = np.zeros(5, int)
        rows[list(robust_places)] = np.flatnonzero(case.is_robust)
        rows[np.setdiff1d(range(5), robust_places)] = np.flatnonzero(~case.is_robust)
        result = assess(Service(case).classifier(1), case.x[rows], case.y[rows], max_calls=300, **LABELS_ONLY)
        assert result.stopped == "calls"
        figures.append(result["labels"].robust_accuracy)
    assert np.mean(figures) == pytest.approx(0.4) and len(set(figures)) > 2


def test_a_limit_that_no_robust_image_fits_into_is_warned_of(problem):
    case = problem(40, robust=0.1, wrong=0.9)
    result = assess(Service(case).classifier(1), case.x, case.y, max_calls=200, **LABELS_ONLY)
    assert result["labels"].robust_accuracy == 0 and result["labels"].share.high > 0.1
    assert any("favours images that fall" in text for text in result.warnings)


def test_a_limit_that_pays_for_everything_changes_nothing(problem):
    case = problem(20)
    model = case.model(defences=SmallNoise(0.05))
    free, limited = (assess(model, case.x, case.y, max_calls=calls, **SETTINGS) for calls in (None, 10**6))
    assert free.passes == limited.passes and (free["queries"].held == limited["queries"].held).all()


def test_the_cost_is_stated_first_and_is_not_passed(problem, capsys):
    case = problem(40, robust=1, wrong=0)
    service = Service(case)
    estimate = assess(service.classifier(1), case.x, case.y, **{**SETTINGS, "verbose": True}, dry_run=True)
    assert service.calls < 60 and estimate.cost in capsys.readouterr().err
    stated = int(estimate.cost.split("about ")[1].split()[0].replace(",", ""))
    assert stated / 2 < assess(service.classifier(1), case.x, case.y, **SETTINGS).calls <= stated


def test_a_failure_in_the_middle_of_an_attack_loses_no_answer(problem, tmp_path):
    case = problem(40)
    whole = Service(case)
    expected = assess(whole.classifier(), case.x, case.y, **SETTINGS)
    first, second = Service(case, breaks_at=whole.calls * 0.8), Service(case)
    with pytest.raises(RemoteError):
        assess(first.classifier(), case.x, case.y, out=tmp_path, **SETTINGS)
    (record,) = tmp_path.glob("progress/*/*/*.answers")
    record.write_bytes(record.read_bytes()[:-3])
    result = assess(second.classifier(), case.x, case.y, out=tmp_path, **SETTINGS)
    assert (result["labels"].held == expected["labels"].held).all()
    # It looks at the model again, and checks a sample of the earlier answers.
    assert second.calls < whole.calls * 0.2 + 250


def test_a_redeployed_endpoint_does_not_inherit_the_verdict(problem, tmp_path):
    case, settings = problem(40), {"out": tmp_path, "require": "labels>=20%", **SETTINGS}
    assert assess(Service(case).classifier(), case.x, case.y, **settings).met
    again = Service(case)
    assert assess(again.classifier(), case.x, case.y, **settings).met and again.calls < 150
    case.w = -case.w
    result = assess(Service(case).classifier(), case.x, case.y, **settings)
    assert not result.met and any("none was reused" in text for text in result.warnings)


def test_a_local_model_resumes_to_the_same_result_but_other_weights_or_defences_do_not(problem, tmp_path):
    class Failing(Linear):
        limit = 3000

        def forward(self, x):
            if self.seen > self.limit:
                raise KeyboardInterrupt
            return super().forward(x)

    case = problem(40)

    def run(module, sigma=0.02, out=tmp_path):
        return assess(case.model(module, defences=SmallNoise(sigma)), case.x, case.y, out=out, **SETTINGS)

    with pytest.raises(KeyboardInterrupt):
        run(Failing(case.w))
    next(tmp_path.glob("progress/*/*/step-*.npz")).write_bytes(b"torn")
    expected, resumed = run(Linear(case.w), out=None), run(Linear(case.w))
    assert resumed.passes < expected.passes - 1000 and run(Linear(case.w)).passes < 1000
    assert all((resumed[name].held == figure.held).all() for name, figure in expected.threat_models.items())
    assert run(Linear(case.w * 1.01)).passes > 3000 and run(Linear(case.w), sigma=0.021).passes > 3000


def test_a_change_that_no_weight_shows_is_noticed(problem, tmp_path):
    case = problem(4)
    for offset, is_new in (0.0, False), (0.01, True):
        result = assess(case.model(Linear(case.w, offset)), case.x, case.y, out=tmp_path, **SETTINGS)
        assert any("none was reused" in text for text in result.warnings) == is_new


def test_a_folder_of_other_files_is_left_alone(problem, tmp_path):
    case = problem(4)
    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(ValueError, match="not empty"):
        assess(case.model(), case.x, case.y, out=tmp_path, **SETTINGS)
    assert (tmp_path / "index.html").read_text() == "mine"


@pytest.mark.slow
def test_ray_gives_the_same_figures_and_keeps_to_one_cap(problem, tmp_path, monkeypatch):
    pytest.importorskip("ray")
    from art_vit.assessment import schedule
    from art_vit.runs.cluster import ray_session

    monkeypatch.setattr(schedule, "_USUAL_SHARD", 4)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    case, on_ray = problem(8), {"ray_address": "auto", "workers": 2, **SETTINGS}
    model = case.model(defences=SmallNoise(0.05))
    here = assess(model, case.x, case.y, **SETTINGS)
    with ray_session(None, 2), serving(flaky(lambda request: case.label_of(request.pixels), 50)) as server:
        there = assess(model, case.x, case.y, out=tmp_path, **on_ray)
        endpoint = RemoteClassifier(server.url, (1, 4, 4), ["cat", "dog"], max_calls=500)
        capped = assess(endpoint, case.x, case.y, **on_ray)
    assert all((there[name].held == figure.held).all() for name, figure in here.threat_models.items())
    assert capped.calls == endpoint.calls == len(server.requests) <= endpoint.max_calls == 500
    assert len(capped.images) and (capped["labels"].held == case.is_robust[capped.images]).all()
