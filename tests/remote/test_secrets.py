import base64
import html
import json
import pickle
from urllib.parse import quote, quote_plus

import httpx
import pytest
from endpoints import Reply
from tiny import images

from art_vit import RemoteClassifier
from art_vit.estimators.remote import RemoteError, UnknownLabelWarning

SHAPE = (3, 4, 6)
X = images(1, SHAPE)
SECRET = "Zq7/x+K9&m2<Wd=41f0?pR"
ENCODINGS = {
    "plain": str,
    "upper case": str.upper,
    "cut short": lambda text: text[:12],
    "URL": quote_plus,
    "URL twice": lambda text: quote(quote(text, safe="")).lower(),
    "HTML": html.escape,
    "JSON": lambda text: json.dumps(text).replace("/", r"\/").replace("&", r"\u0026").replace("<", r"\u003c")[1:-1],
    "hex": lambda text: text.encode().hex(),
    "base64": lambda text: base64.b64encode(f"Bearer {text}".encode()).decode(),
    "base64 for URLs": lambda text: base64.urlsafe_b64encode(f"k={text}".encode()).decode(),
    "wrapped": lambda text: " ".join(text[start : start + 5] for start in range(0, len(text), 5)),
}


def client(url, **options):
    return RemoteClassifier(url, SHAPE, ["cat", "dog"], retries=0, **options)


@pytest.mark.parametrize("place", ["token", "query", "password"])
def test_an_echoed_secret_is_hidden_in_every_encoding(serve, monkeypatch, place):
    replies = []
    server = serve(lambda request: replies.pop())
    monkeypatch.setenv("MODEL_TOKEN", SECRET)
    urls = {
        "token": server.url,
        "query": f"{server.url}/?top=5&key={quote_plus(SECRET)}",
        "password": server.url.replace("//", f"//me:{quote_plus(SECRET)}@"),
    }
    monkeypatch.setenv("MODEL_URL", urls[place])
    for name, encode in ENCODINGS.items():
        remote = client("env:MODEL_URL", token_env="MODEL_TOKEN" if place == "token" else None)
        echo = encode(SECRET)
        replies[:] = [Reply(f"Bad key {echo}".encode(), 403), f"Quota used up for {echo}".encode(), f"Hello {echo}"]
        with pytest.warns(UnknownLabelWarning) as warned:
            remote.predict(X)
        shown = [str(warned.pop(UnknownLabelWarning).message), *remote.unknown_labels]
        for _ in range(2):
            with pytest.raises(RemoteError) as error:
                remote.predict(X)
            shown.append(str(error.value))
        assert all("***" in text and echo[4:12] not in text for text in shown), name
        assert echo[4:12].encode() not in pickle.dumps(remote), name


def test_a_class_that_the_query_string_names_is_still_read(serve):
    server = serve(lambda request: "Gold_Fish")
    remote = RemoteClassifier(f"{server.url}/?classes=tench,goldfish", SHAPE, ["tench", "gold fish"])
    assert remote.predict(X).argmax() == 1


@pytest.mark.parametrize("is_function", [False, True])
def test_control_characters_are_escaped(serve, is_function):
    label = "\x1b[31mfox\x00\u202e\ud800"
    remote = client((lambda image: label) if is_function else serve(lambda request: label).url)
    with pytest.warns(UnknownLabelWarning):
        remote.predict(X)
    assert list(remote.unknown_labels) == [r"\x1b[31mfox\x00\u202e\ud800"]
    with pytest.raises(RemoteError) as error:
        client(serve(lambda request: Reply(b"\x1b[2J\r\nno", 400)).url).predict(X)
    assert str(error.value).isprintable()


@pytest.fixture
def sent(monkeypatch):
    """The requests that would have been sent. No connection is made."""
    requests = []

    def send(self, request, **options):
        requests.append(request)
        return httpx.Response(200, json="dog")

    monkeypatch.setattr(httpx.Client, "send", send)
    monkeypatch.setenv("MODEL_TOKEN", SECRET)
    return requests


@pytest.mark.parametrize(
    ("url", "token_env"),
    [
        ("http://models.example/classify", "MODEL_TOKEN"),
        ("HTTP://192.0.2.1/v2/models/m", "MODEL_TOKEN"),
        ("http://localhost.models.example", "MODEL_TOKEN"),
        ("http://me:hunter22@models.example", None),
        ("http://models.example/?api_key=hunter22", None),
    ],
)
def test_a_secret_does_not_travel_unencrypted_unless_the_user_says_so(sent, url, token_env):
    with pytest.raises(ValueError, match=r"unencrypted.*allow_http") as error:
        client(url, token_env=token_env)
    assert not sent and "hunter22" not in str(error.value)
    assert client(url, token_env=token_env, protocol="image", allow_http=True).predict(X).argmax() == 1


def test_https_loopback_and_calls_without_a_secret_need_no_leave(sent, monkeypatch):
    client("http://models.example/?top_k=5").predict(X)
    for url in "https://models.example", "http://localhost:8000", "http://127.0.0.2", "http://[::1]":
        monkeypatch.setenv("MODEL_URL", url)
        remote = client("env:MODEL_URL", token_env="MODEL_TOKEN")
        remote.predict(X)
    monkeypatch.setenv("MODEL_URL", "http://models.example")
    with pytest.raises(ValueError, match="unencrypted"):
        remote.predict(X)
    assert len(sent) == 5


def test_a_call_for_this_machine_passes_no_proxy(serve, monkeypatch):
    proxy = serve(lambda request: "cat")
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.delenv("NO_PROXY", raising=False)
    monkeypatch.setenv("http_proxy", proxy.url)
    assert client(serve(lambda request: "dog").url).predict(X).argmax() == 1 and not proxy.requests


def test_the_identity_follows_what_decides_the_answers(sent):
    url = "https://models.example/classify?model=a"
    first = client(url)
    identity = first.identity
    first.predict(X)
    assert identity == first.identity == client(url, rate=5, token_env="MODEL_TOKEN").identity
    others = [client(url.replace("=a", "=b")), client(url, label_map={"fox": "dog"}), client(url, reject_labels=["no"])]
    assert len({identity, *(other.identity for other in others)}) == 4
