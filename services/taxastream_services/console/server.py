"""Serves the console from a background thread."""

import re
import socket
import threading
from collections.abc import Callable, Generator
from contextlib import contextmanager, suppress
from ipaddress import IPv4Address

import uvicorn

from taxastream.core.workspace import Workspace
from taxastream.errors import UserError
from taxastream_services.console.app import build_app
from taxastream_services.console.security import AccessPolicy
from taxastream_services.console.state import ConsoleState
from taxastream_services.tokens import get_configured_token, load_or_create_token

_SHUTDOWN_TIMEOUT_S = 5
_LOOPBACK_ADDRESS = "127.0.0.1"


@contextmanager
def run_console(
    workspace: Workspace,
    address: str,
    default_model_name: str,
    get_consumer_lag: Callable[[], int | None] | None = None,
) -> Generator[str]:
    """Serve until the context exits, and yield the start-up URL.

    The URL holds the token, unless the operator set one in the environment.

    Args:
        address: HOST:PORT. Port 0 takes any free one.
        get_consumer_lag: Returns the number of Kafka messages that are not stored yet, if that is known.
    """
    host, port = _parse_address(address)
    configured_token = get_configured_token(str(host))
    token = configured_token or load_or_create_token(workspace.root)
    policy = AccessPolicy(host, token, is_token_generated=configured_token is None)
    state = ConsoleState(workspace, default_model_name, get_consumer_lag)
    config = uvicorn.Config(
        build_app(state, policy),
        log_config=None,
        log_level="error",
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_S,
    )
    server = uvicorn.Server(config)
    with _open_listening_socket(host, port) as listener:
        url = f"http://{_LOOPBACK_ADDRESS if host.is_unspecified else host}:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), name="console", daemon=True)
        thread.start()
        try:
            yield f"{url}/?token={token}" if policy.is_token_generated else url
        finally:
            server.should_exit = True
            state.searches.cancel_tasks(_SHUTDOWN_TIMEOUT_S)
            thread.join(2 * _SHUTDOWN_TIMEOUT_S)


def _parse_address(address: str) -> tuple[IPv4Address, int]:
    host, _, port = address.rpartition(":")
    if re.fullmatch(r"[0-9]{1,5}", port) and int(port) < 2**16:
        with suppress(ValueError):
            return IPv4Address(_LOOPBACK_ADDRESS if host == "localhost" else host), int(port)
    raise UserError(f"{address!r} is not an address. Write an IPv4 address and a port, like 127.0.0.1:8765.")


def _open_listening_socket(host: IPv4Address, port: int) -> socket.socket:
    """Bind in the calling thread, so that a port in use fails the caller and not the server's thread."""
    try:
        return socket.create_server((str(host), port))
    except OSError as error:
        # `create_server` appends the address in parentheses.
        cause = (error.strerror or "").partition(" (")[0]
        raise UserError(
            f"The console cannot listen at {host}:{port}: {cause}. Stop the process that uses it, "
            "or choose another address with `console` under [serving] in the settings."
        ) from error
