import copy
import logging
import pickle
import socket
import threading
import time
import traceback
from collections import Counter
from email.utils import formatdate
from types import SimpleNamespace

import numpy as np
import pytest
from endpoints import DROP, Reply, flaky

from art_vit import RemoteClassifier
from art_vit.estimators.remote import CallLimitError, RemoteError, caller

SHAPE, COUNT = (1, 2, 2), 40
X = np.broadcast_to(np.arange(COUNT, dtype=np.float32).reshape(-1, 1, 1, 1) / 255, (COUNT, *SHAPE))
SECRET = "s3cret-Value_77"


def grey_level(request):
    return int(request.pixels[0, 0, 0])


def client(url, **options):
    return RemoteClassifier(url, SHAPE, nb_classes=COUNT, **options)


@pytest.mark.parametrize("concurrency", [1, 8])
def test_a_flaky_server_answers_each_image_once_and_the_counts_agree(serve, concurrency):
    answered = []
    server = serve(flaky(lambda request: answered.append(grey_level(request)) or grey_level(request)))
    remote = client(server.url, concurrency=concurrency)
    assert remote.predict(X).argmax(1).tolist() == sorted(answered) == list(range(COUNT))
    assert remote.calls == len(server.requests) == COUNT + remote.failed_calls > COUNT


def test_the_cap_holds_under_concurrency_and_paid_answers_are_kept(serve):
    answered = Counter()
    server = serve(flaky(lambda request: answered.update([grey_level(request)]) or grey_level(request)))
    remote = client(server.url, concurrency=8, max_calls=COUNT + 1)
    with pytest.raises(CallLimitError, match="41 of the 41 calls"):
        remote.predict(X)
    assert remote.calls == len(server.requests) == COUNT + 1
    remote.max_calls = 1000
    assert remote.predict(X).argmax(1).tolist() == list(range(COUNT))
    assert set(answered.values()) == {1}
    remote.predict(X)
    assert set(answered.values()) == {2}


def test_a_batch_that_cannot_be_afforded_costs_nothing(serve):
    server = serve(grey_level)
    with pytest.raises(CallLimitError, match="needs 40 more"):
        client(server.url, max_calls=COUNT - 1).predict(X)
    assert not server.requests


def test_calls_overlap_up_to_the_concurrency():
    barrier, threads = threading.Barrier(3, timeout=20), set()

    def meet(image):
        barrier.wait()
        threads.add(threading.get_ident())
        return 0

    client(meet, concurrency=3).predict(X[:9])
    assert len(threads) == 3


@pytest.fixture
def clock(monkeypatch):
    """A clock that only waiting moves."""
    clock = SimpleNamespace(now=0.0)

    class Event(threading.Event):
        def wait(self, seconds):
            clock.now += seconds

    monkeypatch.setattr(caller, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(caller, "threading", SimpleNamespace(Event=Event, RLock=threading.RLock))
    return clock


@pytest.mark.parametrize(("header", "wait"), [("7", 7), ("date", 3600), ("9" * 400, 5000), ("soon", 0), ("-3", 0)])
def test_retry_after_is_respected_up_to_a_cap(serve, clock, header, wait):
    header, times = formatdate(time.time() + 3600, usegmt=True) if header == "date" else header, []
    replies = [Reply(status=429, headers={"Retry-After": header}), 0]
    server = serve(lambda request: times.append(clock.now) or replies[request.number])
    client(server.url, max_wait=5000).predict(X[:1])
    assert times[1] - times[0] == pytest.approx(wait, rel=0.02, abs=0.01)


def test_the_rate_limit_spaces_retries_too(serve, clock):
    times, answer = [], flaky(grey_level)
    server = serve(lambda request: times.append(clock.now) or answer(request))
    client(server.url, rate=4, concurrency=1).predict(X[:8])
    assert len(times) == 11 and np.diff(times) == pytest.approx(0.25)


def test_a_silent_server_times_out(serve):
    released = threading.Event()
    server = serve(lambda request: released.wait(20) and DROP)
    with pytest.raises(RemoteError, match="ReadTimeout"):
        client(server.url, timeout=0.2, retries=0).predict(X[:1])
    released.set()


@pytest.mark.parametrize(("status", "calls", "message"), [(401, 1, "--token-env"), (503, 3, "after try 3")])
def test_a_refusal_is_reported_with_the_servers_words(serve, status, calls, message):
    server = serve(lambda request: Reply(b"not today", status))
    with pytest.raises(RemoteError, match=f"status {status}: 'not today'.*{message}"):
        client(server.url, retries=2).predict(X[:1])
    assert len(server.requests) == calls


def test_a_call_that_never_connects_is_not_counted():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        remote = client(f"http://127.0.0.1:{not_listening.getsockname()[1]}")
        with pytest.raises(RemoteError, match=r"ConnectError.*after try 4"):
            remote.predict(X)
    assert remote.calls == 0


def test_a_function_is_retried_only_for_connection_faults():
    faults = [KeyError("mine"), None, TimeoutError(), ConnectionResetError()]

    def function(image):
        if fault := faults.pop():
            raise fault
        return 5

    remote = client(function)
    assert remote.predict(X[:1]).argmax() == 5 and remote.calls == 3
    with pytest.raises(KeyError):
        remote.predict(X[:1])


@pytest.mark.parametrize("place", ["bearer", "header", "query", "password"])
def test_secrets_reach_the_server_and_nothing_else(serve, monkeypatch, caplog, place):
    def echo(request):
        location = {"Location": request.path}
        return Reply(f"{request.path} {request.headers.get('Authorization')} {SECRET}".encode(), 403, location)

    server = serve(echo)
    monkeypatch.setenv("MODEL_TOKEN", SECRET)
    url, options = {
        "bearer": (server.url, {"token_env": "MODEL_TOKEN"}),
        "header": (server.url, {"token_env": "MODEL_TOKEN", "token_header": "X-Key"}),
        "query": (f"{server.url}/?key={SECRET}", {}),
        "password": (server.url.replace("//", f"//me:{SECRET}@"), {}),
    }[place]
    monkeypatch.setenv("MODEL_URL", url)
    remote, from_environment = client(url, **options), client("env:MODEL_URL", **options)
    with caplog.at_level(logging.DEBUG), pytest.raises(RemoteError, match=r"\*\*\*") as error:
        pickle.loads(pickle.dumps(from_environment)).predict(X[:1])
    basic = "bWU6czNjcmV0LVZhbHVlXzc3"
    assert (basic if place == "password" else SECRET) in str(server.requests[0])
    shown = [caplog.text, repr(remote), str(vars(remote)), *traceback.format_exception(error.value)]
    assert not any(SECRET in text or basic in text for text in [*shown, str(pickle.dumps(from_environment))])
    if not options:
        with pytest.raises(ValueError, match="never stored"):
            pickle.dumps(remote)


def test_a_bad_token_is_refused_without_showing_it(serve, monkeypatch):
    url = serve(grey_level).url
    monkeypatch.setenv("MODEL_TOKEN", f"{SECRET}\nmore")
    for name, message in ((SECRET, "is not set"), ("MODEL_TOKEN", "one line")):
        with pytest.raises(ValueError, match=message) as error:
            client(url, token_env=name)
        assert SECRET not in str(error.value)


def test_redirects_are_counted_and_stay_on_the_server(serve, monkeypatch):
    monkeypatch.setenv("MODEL_TOKEN", SECRET)
    other = serve(grey_level)
    targets = {"/old": "/new", "/away": f"{other.url}/?signature=abcdef", "/loop": "/loop"}
    server = serve(lambda r: Reply(status=307, headers={"Location": targets[r.path]}) if r.path in targets else 3)
    moved = client(f"{server.url}/old", token_env="MODEL_TOKEN")
    assert moved.predict(X[:1]).argmax() == 3 and moved.calls == 2
    assert server.requests[1].headers["Authorization"] == f"Bearer {SECRET}"
    for path, message in (("/away", f"redirects to {other.url}/\\. "), ("/loop", "more than 3 times")):
        with pytest.raises(RemoteError, match=message):
            client(server.url + path, token_env="MODEL_TOKEN").predict(X[:1])
    assert not other.requests


def test_copies_and_shares_stay_under_one_cap(serve):
    server = serve(grey_level)
    remote = client(server.url, max_calls=10)
    copy.deepcopy(remote).predict(X[:2])
    shares = [pickle.loads(pickle.dumps(remote.share(3))) for _ in range(2)]
    for part in [*shares, remote]:
        with pytest.raises(CallLimitError):
            while True:
                assert part.predict(X[7:8]).argmax() == 7
    assert [part.calls for part in [*shares, remote]] == [3, 3, 4] and len(server.requests) == 10
