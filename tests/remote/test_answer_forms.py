"""Answers as services really give them: with other fields, as notices of an outage, and as rejections."""

import time

import numpy as np
import pytest
from endpoints import Reply
from tiny import images

from art_vit import RemoteClassifier, evaluate
from art_vit.attacks import RayS, Square
from art_vit.estimators.remote import BadAnswerError, RemoteError

SHAPE = (3, 4, 6)
NAMES = ["cat", "dog", "sea lion"]
X = images(1, SHAPE)
GREY = np.full((2, *SHAPE), 128 / 255, np.float32)


def saying(*answers, names=NAMES, **options):
    remaining = iter(answers)
    return RemoteClassifier(lambda image: next(remaining), SHAPE, names, **options)


@pytest.mark.parametrize(
    ("answer", "row"),
    [
        ({"class": 2, "confidence": 0.9}, [0, 0, 0.9, 0]),
        ({"prediction": 1}, [0, 1, 0, 0]),
        ({"prediction": 1.0, "latency_ms": 12}, [0, 1, 0, 0]),
        ({"class_id": 281, "className": "dog", "Probability": 0.6, "error": None}, [0, 0.6, 0, 0]),
        ({"name": "resnet", "prediction": "dog", "status": "ok", "code": 200}, [0, 1, 0, 0]),
        ({"cat": 0.1, "dog": 0.7, "latency_ms": 12, "modelVersion": 3, "model": "vit"}, [0.1, 0.7, 0, 0]),
        ({"cat": 0.1, "dog": 0.7, "sea lion": 0.2, "dauer": 12.5}, [0.1, 0.7, 0.2, 0]),
        ({"cat": 0.5, "dog": 0.2, "fox": 7.0}, [0.5, 0.2, 0, 7]),
        ({"scores": [0.1, 0.2, 0.7], "latency_ms": 12}, [0.1, 0.2, 0.7, 0]),
        ({"predictions": [[0.1, 0.2, 0.7]]}, [0.1, 0.2, 0.7, 0]),
        ({"result": {"probabilities": {"dog": 0.7, "cat": 0.2}}}, [0.2, 0.7, 0, 0]),
        ({"labels": ["dog", "cat"], "scores": [0.7, 0.2]}, [0.2, 0.7, 0, 0]),
        ({"predictions": [{"tagName": "dog", "probability": 0.7}, {"name": "cat", "score": 0.2}]}, [0.2, 0.7, 0, 0]),
        ({"label": "dog", "scores": [0.2, 0.7, 0.1]}, [0.2, 0.7, 0.1, 0]),
        ({"label": "cat", "scores": [0.2, 0.7, 0.1]}, [1, 0, 0, 0]),
        ({"result": "dog", "confidence": 0.7}, [0, 0.7, 0, 0]),
        ({"result": "ok", "classes": ["dog", "cat"], "predictions": [0.7, 0.2]}, [0.2, 0.7, 0, 0]),
        ({"class_id": 207, "probabilities": {"dog": 0.7, "bar code": 0.2}}, [0, 0.7, 0, 0.2]),
        ({"dog": 0.7, "bar code": 0.2}, [0, 0.7, 0, 0.2]),
        ({"dog": 0.7, "rejected": 0.3}, [0, 0.7, 0, 0]),
        ({"prediction": np.int64(1), "probs": np.float32([0.25, 0.5, 0.25])}, [0.25, 0.5, 0.25, 0]),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_fields_are_not_taken_for_labels(answer, row):
    assert saying(answer).predict(X)[0] == pytest.approx(row)


def test_a_class_may_have_the_name_of_a_field_or_a_notice():
    names = ["error", "time", "rejected", "busy"]
    remote = saying({"error": 0.2, "time": 0.7}, "rejected", {"label": "busy"}, names=names)
    assert remote.predict(images(3, SHAPE)).argmax(1).tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "answer",
    [{"prediction": 0.9}, {"confidence": 0.9}, {"latency_ms": 3}, {"result": None}, {"result": 0.9}, {"status": "ok"}],
)
def test_an_answer_without_a_class_is_refused(answer):
    with pytest.raises(BadAnswerError, match="no classification"):
        saying(answer).predict(X)


@pytest.mark.parametrize(
    "notice",
    [
        b"Service busy",
        "Too many requests, try again later",
        {"error": "Model is loading", "estimated_time": 20.0},
        {"error": 500},
        {"status": "pending", "prediction": None},
        {"code": 429, "retry_after": 5},
        {"status": "busy", "predictions": []},
        {"success": False, "label": "dog"},
        [{"label": "Service unavailable", "score": 1.0}],
        {"message": "Rejected: too many requests"},
        b"Dienst ausgelastet",
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_a_notice_with_status_200_is_retried_and_fools_nothing(serve, notice):
    server = serve(lambda request: notice if request.number % 3 == 1 else {"cat": 0.9, "dog": 0.1})
    remote = RemoteClassifier(server.url, SHAPE, NAMES, concurrency=1)
    attack = Square(remote, eps=8 / 255, max_queries=4, verbose=False)
    assert evaluate(remote, attack, GREY, np.zeros(2, int), draws=1).robust_accuracy == 1
    assert remote.failed_calls == (len(server.requests) + 1) // 3 and not remote.unknown_labels


def test_a_notice_that_lasts_ends_the_run_unless_it_is_mapped():
    with pytest.raises(RemoteError, match=r"'busy bee' reads as a notice.*label_map.*after try 3"):
        RemoteClassifier(lambda image: "busy bee", SHAPE, NAMES, retries=2).predict(X)
    assert saying("busy bee", label_map={"busy bee": None}).predict(X).tolist() == [[0, 0, 0, 1]]


@pytest.mark.parametrize(
    "rejection",
    [
        "REJECTED",
        "rejected: adversarial input",
        -1,
        [],
        [0, 0, 0],
        {"label": None, "score": 0.3},
        {"predictions": []},
        {"status": "rejected"},
        {"label": "dog", "rejected": True},
        {"label": "abstain", "scores": [0.3, 0.4, 0.3]},
        {"reject": 0.8, "dog": 0.2},
        "abgelehnt",
    ],
)
def test_a_rejection_is_a_row_of_zeros(rejection):
    remote = saying(rejection, reject_labels=["abgelehnt"])
    assert remote.predict(X).tolist() == [[0, 0, 0, 0]]


@pytest.mark.parametrize("label", [0, 1])
def test_a_rejection_never_counts_as_fooled(label):
    remote = RemoteClassifier(lambda image: label if (np.array(image) == 128).all() else "rejected", SHAPE, NAMES)
    result = evaluate(remote, RayS(remote, eps=8 / 255, max_queries=9, verbose=False), GREY, np.full(2, label), draws=1)
    assert (result.clean_accuracy, result.robust_accuracy) == (1, 1)


def test_a_label_that_may_be_a_rejection_or_a_class_is_refused_until_the_user_says():
    with pytest.raises(BadAnswerError, match=r"reject_labels=\['Unknown'\].*label_map=\{'Unknown': None\}"):
        saying("Unknown").predict(X)
    assert saying("Unknown", reject_labels=["Unknown"]).predict(X).tolist() == [[0, 0, 0, 0]]
    assert saying("Unknown", label_map={"Unknown": None}).predict(X).tolist() == [[0, 0, 0, 1]]
    with pytest.raises(ValueError, match="Choose one"):
        saying(label_map={"Unknown": None}, reject_labels=["Unknown"])


def test_a_first_synonym_finds_its_class_before_a_name_in_another_case():
    names = ["Cardigan, Cardigan Welsh corgi", "tabby, tabby cat", "cardigan"]
    assert saying({"Cardigan": 0.6, "cardigan": 0.3}, names=names).predict(X)[0] == pytest.approx([0.6, 0, 0.3, 0])


@pytest.mark.filterwarnings("ignore")
def test_a_new_label_costs_no_pass_over_21000_classes():
    names = [f"kind {index}, sort {index}" for index in range(21_000)]
    answers = [{f"kind {i}": 0.5, f"other {i}": 0.2, f"LABEL_{i + 1}": 0.1, f"n{i:08}": 0.1} for i in range(0, 602, 2)]
    remote = saying(*answers, names=names)
    remote.predict(X)
    start = time.process_time()
    assert remote.predict(X.repeat(300, 0)).argmax(1).tolist() == list(range(2, 602, 2))
    assert time.process_time() - start < 2


@pytest.mark.parametrize(("accepted", "status"), [("application/json", 400), ("*/*", 406)])
def test_a_server_that_takes_one_accept_header_is_served(serve, accepted, status):
    server = serve(
        lambda request: b"\xef\xbb\xbfdog\r\n" if request.headers["Accept"] == accepted else Reply(b"", status)
    )
    assert RemoteClassifier(server.url, SHAPE, NAMES).predict(X).argmax() == 1
