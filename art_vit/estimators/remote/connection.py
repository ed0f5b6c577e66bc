"""HTTP: one request at a time, with its failures sorted into those to retry and those to report."""

import logging
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import closing
from contextvars import ContextVar
from email.utils import parsedate_to_datetime
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypeVar

from art_vit.checks import check_number, import_extra
from art_vit.estimators.remote.address import Address, public_url
from art_vit.estimators.remote.caller import Caller
from art_vit.estimators.remote.errors import BadAnswerError, RemoteError, TransientError

if TYPE_CHECKING:
    import httpx

T = TypeVar("T")
MOST_ANSWER_BYTES = 8 * 2**20
_MOST_REDIRECTS = 3
_NEEDS_A_TOKEN = " Put a valid token in an environment variable, and name that with --token-env, or `token_env`."
_ADVICE = {
    401: _NEEDS_A_TOKEN,
    403: _NEEDS_A_TOKEN,
    404: " Check the URL.",
    413: " Lower `max_batch`, or the size of the images.",
}
_sending: ContextVar[bool] = ContextVar("art_vit_sending", default=False)


def _is_not_our_request(record: logging.LogRecord) -> bool:
    return not _sending.get()


@cache
def _trusted_certificates() -> ssl.SSLContext:
    return import_extra("httpx", "remote").create_ssl_context()


class Connection:
    def __init__(self, address: Address, caller: Caller, timeout: float) -> None:
        check_number("timeout", timeout, above=True)
        self.address = address
        self._caller = caller
        self._timeout = timeout
        self._client = self._new_client()

    def request(
        self,
        path: str,
        read: Callable[[bytes], T],
        body: bytes | None = None,
        content_type: str = "application/json",
        stop: threading.Event | None = None,
        most_bytes: int = MOST_ANSWER_BYTES,
    ) -> T:
        """POST `body`, or GET without one, and `read` the answer."""
        url = self.address.parts._replace(path=path).geturl()
        headers = {"Accept": "application/json, */*;q=0.5", "Accept-Encoding": "identity", **self.address.headers()}
        if body is not None:
            headers["Content-Type"] = content_type
        request = self._client.build_request("GET" if body is None else "POST", url, content=body, headers=headers)
        for _ in range(_MOST_REDIRECTS + 1):
            response, content = self._caller.call(partial(self._send, request, most_bytes), stop)
            if response.next_request is None:
                break
            request = self._checked_redirect(request, response.next_request)
        if not response.is_success:
            raise RemoteError(self._described(response, content) + _ADVICE.get(response.status_code, ""))
        try:
            return read(content)
        except BadAnswerError as error:
            problem = self.address.redacted(str(error))
        raise BadAnswerError(f"{problem} {self._described(response, content)}")

    def close(self) -> None:
        """Drop the open sockets. A later request opens new ones."""
        self._client.close()
        self._client = self._new_client()

    def _new_client(self) -> "httpx.Client":
        httpx = import_extra("httpx", "remote")
        # These log whole URLs and headers.
        for name in ("httpx", "httpcore.http11"):
            logging.getLogger(name).addFilter(_is_not_our_request)
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=self._caller.concurrency)
        return httpx.Client(
            timeout=self._timeout, limits=limits, verify=_trusted_certificates(), follow_redirects=False
        )

    def _send(self, request: "httpx.Request", most_bytes: int) -> tuple["httpx.Response", bytes]:
        import httpx

        deadline = time.monotonic() + self._timeout
        content = bytearray()
        token = _sending.set(True)
        try:
            with closing(self._client.send(request, stream=True)) as response:
                for chunk in response.iter_bytes():
                    content += chunk
                    if len(content) > most_bytes:
                        raise BadAnswerError(f"{self.address} answered with more than {most_bytes:,} bytes.")
                    if time.monotonic() > deadline:
                        raise httpx.ReadTimeout("the answer came too slowly")
        except httpx.RequestError as error:
            reason = self.address.redacted(f"{type(error).__name__}: {error}".rstrip("."))
            sent = not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            raise TransientError(f"{self.address} gave no answer ({reason}).", sent=sent) from None
        finally:
            _sending.reset(token)
        if response.status_code in (408, 425, 429) or (response.is_server_error and response.status_code != 501):
            wait = seconds_to_wait(response.headers.get("Retry-After", "0"))
            raise TransientError(self._described(response, bytes(content)), wait, answered=True)
        return response, bytes(content)

    def _checked_redirect(self, old: "httpx.Request", new: "httpx.Request") -> "httpx.Request":
        if (new.url.scheme, new.url.netloc, new.method) != (old.url.scheme, old.url.netloc, old.method):
            target = self.address.redacted(public_url(str(new.url)))
            raise RemoteError(
                f"{self.address} redirects to {target}. Only a redirect that repeats the request on the same server "
                "is followed. If you trust the new address, give it as the endpoint."
            )
        return new

    def _described(self, response: "httpx.Response", content: bytes) -> str:
        text = self.address.redacted(content.decode(errors="replace"))
        return f"{self.address} answered with status {response.status_code}: {text[:200]!r}."

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_client": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._client = self._new_client()


def seconds_to_wait(retry_after: str) -> float:
    """A `Retry-After` header, which holds seconds or a date. One that holds neither asks for no wait."""
    try:
        if retry_after.replace(".", "", 1).isdecimal():
            return float(retry_after)
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    except (ValueError, OverflowError):
        return 0.0
