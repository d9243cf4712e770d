"""Authenticates requests, limits their size, and keeps other sites from posting, reading or embedding."""

import hmac
import os
import re
from dataclasses import dataclass, field
from http import HTTPStatus
from ipaddress import IPv4Address

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from taxastream.core.logging import logger
from taxastream.domain.records import MAX_IMAGE_BYTES
from taxastream.errors import get_first_line
from taxastream_services.tokens import TOKEN_FILE_NAME, TOKEN_VARIABLE, is_authorized

_BODY_TOO_LARGE_MESSAGE = (
    f"The request body exceeds the limit of {MAX_IMAGE_BYTES // 2**20} MiB. Send a smaller image."
)
_DEFAULT_RESPONSE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "Cache-Control": "no-cache",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
_PUBLIC_PAGE_PATHS = ("/", "/docs")
_STATELESS_PATHS = ("/v1/classify", "/openapi.json")
_LOOPBACK_HOST_NAMES = ("localhost", "127.0.0.1", "[::1]")


@dataclass(frozen=True)
class AccessPolicy:
    """The console's credentials, and the requests that need them.

    Attributes:
        is_token_generated: The operator set no token. The console is then on loopback, and the routes that
            read no stored data stay open.
    """

    host: IPv4Address
    token: str = field(repr=False)
    is_token_generated: bool

    @property
    def cookie_name(self) -> str:
        """Differs between workspaces, since a browser shares cookies between the ports of a host."""
        return f"taxastream-{self._derive_secret('cookie name')[:8]}"

    @property
    def cookie_value(self) -> str:
        """Derived from the token, so that an open tab survives a restart."""
        return self._derive_secret("session")

    def is_request_authorized(self, request: Request) -> bool:
        path = request.scope["path"]
        if path in _PUBLIC_PAGE_PATHS or path.startswith("/static/"):
            return True
        if self.is_token_generated and path in _STATELESS_PATHS:
            return True
        if is_authorized(request.headers.get("authorization", ""), self.token):
            return True
        cookie = request.cookies.get(self.cookie_name, "")
        return hmac.compare_digest(cookie.encode(), self.cookie_value.encode())

    def is_valid_token(self, candidate: str) -> bool:
        return hmac.compare_digest(candidate.encode(), os.fsencode(self.token))

    def is_allowed_host(self, host_header: str) -> bool:
        """Return False for DNS rebinding, which would reach the routes that a generated token leaves open."""
        host_name = re.sub(r":\d+$", "", host_header.lower())
        return not self.is_token_generated or host_name in (*_LOOPBACK_HOST_NAMES, str(self.host))

    def set_session_cookie(self, response: Response) -> None:
        response.set_cookie(self.cookie_name, self.cookie_value, httponly=True, samesite="strict")

    def _derive_secret(self, purpose: str) -> str:
        return hmac.new(os.fsencode(self.token), purpose.encode(), "sha256").hexdigest()


def build_error_response(status: int, message: str) -> JSONResponse:
    headers = {"WWW-Authenticate": "Bearer"} if status == HTTPStatus.UNAUTHORIZED else None
    return JSONResponse({"error": message}, status, headers)


class SecurityMiddleware:
    """Rejects what `policy` forbids, and gives every response, a failure's too, the security headers."""

    def __init__(self, app: ASGIApp, policy: AccessPolicy) -> None:
        self._app = app
        self._policy = policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received_byte_count = 0
        has_response_started = False

        async def receive_with_size_limit() -> Message:
            # A chunked body has no Content-Length that could be checked in advance.
            nonlocal received_byte_count
            message = await receive()
            received_byte_count += len(message.get("body", b""))
            if received_byte_count > MAX_IMAGE_BYTES:
                raise HTTPException(HTTPStatus.CONTENT_TOO_LARGE, _BODY_TOO_LARGE_MESSAGE)
            return message

        async def send_with_default_headers(message: Message) -> None:
            nonlocal has_response_started
            if message["type"] == "http.response.start":
                has_response_started = True
                headers = MutableHeaders(scope=message)
                for name, value in _DEFAULT_RESPONSE_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        try:
            responder = self._find_rejection_response(Request(scope)) or self._app
            await responder(scope, receive_with_size_limit, send_with_default_headers)
        except ClientDisconnect:
            pass
        except Exception as error:  # A failing page must not fill the service's log with tracebacks.
            cause = f"{type(error).__name__}: {get_first_line(error)}"
            logger.warning(f"The console's request for {scope['path']!r} failed. {cause}")
            if not has_response_started:
                message = f"The console failed. {cause} Try again."
                response = build_error_response(HTTPStatus.INTERNAL_SERVER_ERROR, message)
                await response(scope, receive, send_with_default_headers)

    def _find_rejection_response(self, request: Request) -> JSONResponse | None:
        """Return the error response for `request`, or None if it may proceed."""
        if not self._policy.is_allowed_host(request.headers.get("host", "")):
            message = f"Open the console as localhost, or set {TOKEN_VARIABLE} to use another host name."
            return build_error_response(HTTPStatus.FORBIDDEN, message)
        if _is_forbidden_cross_site_request(request):
            message = "Other sites' pages cannot use the console. Open it in its own tab."
            return build_error_response(HTTPStatus.FORBIDDEN, message)
        if not self._policy.is_request_authorized(request):
            source = (
                f"the workspace's {TOKEN_FILE_NAME}" if self._policy.is_token_generated else TOKEN_VARIABLE
            )
            message = f"Send the token in {source} as `Authorization: Bearer TOKEN`."
            return build_error_response(HTTPStatus.UNAUTHORIZED, message)
        if int(request.headers.get("content-length", 0)) > MAX_IMAGE_BYTES:
            return build_error_response(HTTPStatus.CONTENT_TOO_LARGE, _BODY_TOO_LARGE_MESSAGE)
        return None


def _is_forbidden_cross_site_request(request: Request) -> bool:
    headers = request.headers
    host = headers.get("host", "")
    if headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
        return True
    # A link, as in an alert, may open the front page, which holds no data and changes nothing.
    is_front_page_link = (
        request.method == "GET"
        and request.scope["path"] == "/"
        and headers.get("sec-fetch-dest") == "document"
    )
    return not is_front_page_link and headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
