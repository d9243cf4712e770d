"""Loopback proxies that throttle a TCP connection, or fail requests to an S3 store."""

import socket
import socketserver
import threading
import time
from collections.abc import Generator
from contextlib import closing, contextmanager, suppress
from enum import Enum, auto
from functools import partial
from http import HTTPStatus
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from infra.local_kafka import LOOPBACK

_CHUNK_BYTES = 16 * 2**10


class ThrottlingProxy(socketserver.ThreadingTCPServer):
    """Forwards connections to a loopback port. Each direction of each connection has the full rate."""

    daemon_threads = True

    def __init__(self, target_port: int, listen_port: int = 0) -> None:
        super().__init__((LOOPBACK, listen_port), _ForwardingHandler)
        self.target_port = target_port
        self.bytes_per_s: float | None = None
        self.is_link_down = False
        self.uploaded_bytes = 0

    def forward_bytes(self, source: socket.socket, destination: socket.socket, *, is_upload: bool) -> None:
        """Copy until either socket closes or the link goes down, and then shut both down."""
        with suppress(OSError):
            while (chunk := source.recv(_CHUNK_BYTES)) and not self.is_link_down:
                if bytes_per_s := self.bytes_per_s:
                    time.sleep(len(chunk) / bytes_per_s)
                destination.sendall(chunk)
                if is_upload:
                    self.uploaded_bytes += len(chunk)
        for connection in (source, destination):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _ForwardingHandler(socketserver.BaseRequestHandler):
    server: ThrottlingProxy

    def handle(self) -> None:
        with suppress(OSError), socket.create_connection((LOOPBACK, self.server.target_port)) as target:
            for connection in (target, self.request):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            forward_bytes = self.server.forward_bytes
            forward_download = partial(forward_bytes, target, self.request, is_upload=False)
            threading.Thread(target=forward_download, daemon=True).start()
            forward_bytes(self.request, target, is_upload=True)


class StoreFault(Enum):
    OUTAGE = auto()
    """Every connection is closed without a response."""
    SERVER_ERROR = auto()
    """Every third request gets a 503, and does not reach the store."""
    LOST_RESPONSE = auto()
    """A commit reaches the store, and its connection is then closed without a response."""
    ERROR_AFTER_COMMIT = auto()
    """A commit reaches the store, and gets a 500, so the client's retry meets its own log entry."""


class StoreProxy(ThreadingHTTPServer):
    """Forwards HTTP requests to a loopback port with their signed headers unchanged."""

    def __init__(self, target_port: int) -> None:
        super().__init__((LOOPBACK, 0), _StoreHandler)
        self.target_port = target_port
        self.fault: StoreFault | None = None
        self.request_count = 0
        self.failed_paths: list[str] = []

    def handle_error(self, *_: object) -> None:
        """Print no traceback, since the harness kills clients in the middle of a request."""


class _StoreHandler(BaseHTTPRequestHandler):
    server: StoreProxy
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward_request(self) -> None:
        proxy = self.server
        fault = proxy.fault
        proxy.request_count += 1
        body = self._read_body()
        if fault is StoreFault.OUTAGE:
            return self._fail_request(None)
        if fault is StoreFault.SERVER_ERROR and proxy.request_count % 3 == 0:
            return self._fail_request(HTTPStatus.SERVICE_UNAVAILABLE)
        with closing(HTTPConnection(LOOPBACK, proxy.target_port)) as connection:
            headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
            connection.request(self.command, self.path, body, headers)
            response = connection.getresponse()
            content = response.read()
        is_commit = self.command == "PUT" and self.path.endswith(".json") and response.status == HTTPStatus.OK
        if is_commit and fault is StoreFault.LOST_RESPONSE:
            return self._fail_request(None)
        if is_commit and fault is StoreFault.ERROR_AFTER_COMMIT:
            return self._fail_request(HTTPStatus.INTERNAL_SERVER_ERROR)
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            if name.lower() not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        if response.getheader("Content-Length") is None:
            self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)
        return None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward_request

    def log_message(self, *_: object) -> None:
        pass

    def _read_body(self) -> bytes:
        """Return the body with its chunked framing, if any, since the headers are forwarded too."""
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        parts = []
        while True:
            size_line = self.rfile.readline()
            chunk_size = int(size_line.split(b";")[0], 16)
            parts += [size_line, self.rfile.read(chunk_size + 2)]
            if not chunk_size:
                return b"".join(parts)

    def _fail_request(self, status: HTTPStatus | None) -> None:
        """Close the connection after responding with `status`, or without a response if it is None."""
        self.server.failed_paths.append(self.path)
        self.close_connection = True
        if status:
            self.send_error(status)


@contextmanager
def run_server_thread[Server: socketserver.TCPServer](server: Server) -> Generator[Server]:
    """Serve requests in a background thread for the duration of the block."""
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()
