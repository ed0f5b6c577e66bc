from contextlib import ExitStack

import pytest
from endpoints import serving

from art_vit.estimators.remote import caller


@pytest.fixture(autouse=True)
def quick_and_local(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(caller, "_FIRST_BACKOFF", 1e-4)


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda answer: stack.enter_context(serving(answer))
