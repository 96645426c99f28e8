"""Refuses, before parsing, a request whose body is too large or whose Host is not this server's."""

import ipaddress
import json
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 1 << 20


def refusal(status: int, message: str, field: str | None = None) -> Response:
    content = {"error": {"message": message, "type": "invalid_request_error", "param": field, "code": None}}
    return Response(json.dumps(content), status, media_type="application/json")


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


class Admission:
    """`loopback_name` is the server's --host, if that is on loopback. Requests must then name it, or this machine.

    Otherwise any web page could use the model, by pointing a name of its own at 127.0.0.1.
    """

    def __init__(self, app: ASGIApp, loopback_name: str | None) -> None:
        self._app, self._loopback_name = app, loopback_name

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        if not self._is_for_us(host := headers.get("host", "")):
            cause = f"This server is on loopback, and answers to localhost and its own address, not to Host {host!r}."
            return await refusal(403, cause)(scope, receive, send)
        body = None if int(headers.get("content-length", 0)) > MAX_BODY_BYTES else await _read_body(receive)
        if body is None:
            cause = f"The request is too large. The limit is {MAX_BODY_BYTES:,} bytes."
            return await refusal(413, cause)(scope, receive, send)
        unread = [body]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, receive_again, send)

    def _is_for_us(self, host: str) -> bool:
        if self._loopback_name is None:
            return True
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            return False
        return is_loopback(name) or name == self._loopback_name.lower()


async def _read_body(receive: Receive) -> Message | None:
    """Returns the body as one message, or None once it passes the limit. A body in chunks declares no length."""
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        body += message.get("body", b"")
        if len(body) > MAX_BODY_BYTES:
            return None
        if not message.get("more_body"):
            return {"type": "http.request", "body": bytes(body)}
    return message  # The client has disconnected.
