import pickle

import numpy as np
import pytest
from tiny import images

from art_vit import RemoteClassifier, evaluate
from art_vit.attacks import Square
from art_vit.estimators.remote import BadAnswerError, UnknownLabelWarning

SHAPE, NAMES = (3, 4, 6), ["cat", "dog", "sea lion"]
X = images(1, SHAPE)


def saying(*answers, names=NAMES, **options):
    remaining = iter(answers)
    return RemoteClassifier(lambda image: next(remaining), SHAPE, names, **options)


@pytest.mark.parametrize("channels", [1, 3])
def test_the_server_gets_a_png_of_the_nearest_levels(serve, channels):
    server = serve(lambda request: "cat")
    levels = np.random.default_rng(0).integers(256, size=(5, channels, 4, 6))
    x = (levels + np.random.default_rng(1).uniform(-0.49, 0.49, levels.shape)) / 255
    RemoteClassifier(f"{server.url}/classify?top=3", x.shape[1:], NAMES, concurrency=1).predict(x)
    assert (np.stack([request.pixels for request in server.requests]) == levels).all()
    assert {(r.path, r.headers["Content-Type"]) for r in server.requests} == {("/classify?top=3", "image/png")}


def test_every_form_of_answer(serve):
    forms = [
        ([{"label": "dog", "score": 0.7}, {"label": "cat", "score": 0.2}], [0.2, 0.7, 0, 0], "top_k"),
        ([[{"label": "dog", "score": 0.7}, {"label": "cat", "score": 0.2}]], [0.2, 0.7, 0, 0], "top_k"),
        ({"label": "dog", "score": 0.7}, [0, 0.7, 0, 0], "top_k"),
        ({"Sea_Lion": 0.5, "cat": 0.3, "dog": 0.2}, [0.3, 0.2, 0.5, 0], "scores"),
        ([0.1, 0.2, 0.7], [0.1, 0.2, 0.7, 0], "scores"),
        ({"dog": -1, "sea lion": -2}, [-102, -1, -2, -102], "top_k"),
        *(
            (label, [0, 1, 0, 0], "labels")
            for label in ("dog", b"dog\n", 1, "LABEL_1", {"label": "dog"}, ["dog", "cat"], {"dog": 1.0, "cat": 0})
        ),
    ]
    server = serve(lambda request: forms[request.number][0])
    for form, row, kind in forms:
        remote = RemoteClassifier(server.url, SHAPE, NAMES)
        assert remote.answers is None
        assert remote.predict(X)[0] == pytest.approx(row), form
        assert remote.answers == kind, form


def test_garbage_is_refused_and_not_retried(serve):
    garbage = [
        (b"<html>Please log in</html>", "neither JSON nor a label.*Please log in"),
        (b'[{"label": "cat", "sco', "neither JSON"),
        (b"\xff\xd8\xff", "neither JSON"),
        (b"[" * 100_000, "neither JSON"),
        (b'{"data":' * 600 + b"1" + b"}" * 600, "nested too deeply"),
        (b'{"cat": NaN, "dog": 0.1}', "NaN"),
        (b'{"cat": 1e99}', "infinity"),
        (b'{"cat": 1' + b"0" * 400 + b"}", "infinity"),
        (b"", "label must be"),
        (b"two\nlines", "label must be"),
        *((empty, "no classification") for empty in ({}, None, 0.5, True)),
        ([{"label": "cat", "score": "high"}], "not a number"),
        ([{"label": "cat", "score": 1}, {"label": "dog"}], "2 labels and 1 scores"),
        ([0.5, 0.5], "2 scores with no labels, for 3 classes"),
        (b" " * 9 * 2**20, "more than 8,388,608 bytes"),
    ]
    server = serve(lambda request: garbage[request.number][0])
    remote = RemoteClassifier(server.url, SHAPE, NAMES)
    for _, message in garbage:
        with pytest.raises(BadAnswerError, match=message):
            remote.predict(X)
    assert remote.calls == len(server.requests) == len(garbage)


def test_the_top_answer_survives_ties_and_zeros():
    for answer in ({"dog": 0.5, "cat": 0.5}, {"dog": 0.0}, {"dog": 0.5 + 1e-12, "cat": 0.5}):
        assert saying(answer).predict(X).argmax() == 1


def test_unknown_labels_share_a_column_and_only_win_where_one_of_them_did():
    remote = saying({"cat": 0.4, "fox": 0.3, "wolf": 0.3}, {"fox": 0.6, "cat": 0.4})
    assert remote.predict(X)[0] == pytest.approx([0.4, 0, 0, 0.3])
    with pytest.warns(UnknownLabelWarning, match="fox"):
        assert remote.predict(X).argmax() == remote.other_class == 3
    assert remote.unknown_labels == {"fox": 1}


@pytest.mark.filterwarnings("ignore")
def test_an_unknown_label_is_a_wrong_answer():
    x = np.full((2, *SHAPE), 128 / 255, np.float32)
    remote = RemoteClassifier(lambda image: "cat" if (np.array(image) == 128).all() else "fox", SHAPE, NAMES)
    result = evaluate(remote, Square(remote, eps=8 / 255, max_queries=5, verbose=False), x, np.zeros(2, int), draws=1)
    assert (result.clean_accuracy, result.robust_accuracy) == (1, 0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("names", "answer", "column"),
    [
        (["tench", "tabby"], "tabby, tabby cat", 1),
        (["tench", "tabby, tabby cat"], "Tabby_Cat", 1),
        (["3", "7"], 7, 1),
        (["3", "7"], 1, 2),
        (["cat", "dog"], "cats", 2),
        (["cat", "dog"], 2, 2),
        (["cat", "cardigan"], {"Cardigan, Welsh corgi": 0.9, "cardigan": 0.1}, 2),
        ([f"class {index}" for index in range(1000)], "n01443537", 1),
    ],
)
def test_names_match_as_labels_in_data_do(names, answer, column):
    assert saying(answer, names=names).predict(X).argmax() == column


def test_doubtful_names_are_refused_until_a_map_settles_them():
    with pytest.raises(BadAnswerError, match=r"fits the classes \[0, 1\]"):
        saying("crane", names=["crane", "crane"]).predict(X)
    answer = {"crane, machine": 0.6, "crane, bird": 0.3}
    with pytest.raises(BadAnswerError, match="both fit class 1"):
        saying(answer, names=["cat", "crane"]).predict(X)
    mapped = saying(answer, names=["cat", "crane"], label_map={"crane, machine": None, "crane, bird": "crane"})
    assert mapped.predict(X)[0] == pytest.approx([0, 0.3, 0.6])


def test_without_names_there_is_no_other_column():
    remote = saying(2, "cat", names=None, nb_classes=3)
    assert remote.predict(X).tolist() == [[0, 0, 1]] and remote.other_class is None
    with pytest.raises(BadAnswerError, match="Give `class_names`"):
        remote.predict(X)


def test_a_function_of_batches():
    x = np.rint(images(5, SHAPE) * 255) / 255
    remote = RemoteClassifier(lambda pixels: pixels.mean((1, 2)), SHAPE, nb_classes=3, max_batch=2)
    assert remote.predict(x) == pytest.approx(255 * x.mean((2, 3)), rel=1e-5)
    assert remote.predict(x[:0]).shape == (0, 3) and remote.calls == 3
    with pytest.raises(BadAnswerError, match="2 answers"):
        RemoteClassifier(lambda pixels: [0], SHAPE, nb_classes=3, max_batch=2).predict(x)
    with pytest.raises(ValueError, match="divide them by 255"):
        remote.predict(x * 255)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"timeout": 3}, "`timeout` does not apply"),
        ({"preprocessing": (0, 1)}, "`preprocessing` does not apply"),
        ({"nb_classes": 4}, "3 by `class_names`, 4 by `nb_classes`"),
        ({"class_names": None}, "Give `class_names`"),
        ({"input_shape": (8, 8, 3)}, "channels, height, width"),
        ({"input_shape": (3, 10**5, 10**5)}, "too large"),
        ({"label_map": {"tabby": "kat"}}, "Did you mean 'cat'"),
        ({"rate": 0}, "`rate`"),
        ({"endpoint": "model.example/predict"}, "a URL such as"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(ValueError, match=message):
        RemoteClassifier(**{"endpoint": print, "input_shape": SHAPE, "class_names": NAMES, **options})


def ranked_by_brightness(image):
    return ["tabby", "unknown", "crane", "dog", "ferret"][np.asarray(image)[0, 0, 0] // 60]


def test_a_pickle_reads_the_labels_as_the_original_does_and_has_a_version():
    meanings = {"label_map": {"tabby": "cat", "crane": None}, "reject_labels": ["unknown"]}
    remote = RemoteClassifier(ranked_by_brightness, (3, 2, 2), ["cat", "dog"], **meanings)
    x = np.arange(5, dtype=np.float32).reshape(5, 1, 1, 1) * np.full((3, 2, 2), 60 / 255, np.float32)
    with pytest.warns(UnknownLabelWarning):
        remote.predict(x)
    loaded = pickle.loads(pickle.dumps(remote))
    assert (loaded.identity, loaded.answers, loaded.unknown_labels) == (remote.identity, "labels", {"ferret": 1})
    assert loaded.predict(x).tolist() == [[1, 0, 0], [0, 0, 0], [0, 0, 1], [0, 1, 0], [0, 0, 1]]
    state = remote.__getstate__()
    state["art_vit"]["version"] += 1
    with pytest.raises(ValueError, match="newer art-vit"):
        object.__new__(RemoteClassifier).__setstate__(state)
