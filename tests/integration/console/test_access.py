"""Tokens, origins and size limits, as a script or another site's page meets them."""

import shutil
import socket
from urllib.parse import urlsplit

import pytest

from taxastream.domain.records import MAX_IMAGE_BYTES
from taxastream.errors import UserError
from taxastream_services.tokens import TOKEN_VARIABLE
from tests.support.console import start_console_client


@pytest.fixture(scope="module", autouse=True)
def unset_token_variable():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
        yield


@pytest.fixture(scope="module")
def shared_client(synthetic_template, tmp_path_factory):
    """A signed-in client of a console that no test modifies."""
    root = shutil.copytree(synthetic_template, tmp_path_factory.mktemp("console") / "workspace")
    with start_console_client(root) as client:
        yield client


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example"},
        {"Host": "localhost.rebound.example:80"},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "document"},
    ],
)
def test_other_sites_can_neither_read_nor_post(shared_client, headers):
    same_origin_headers = {"Origin": shared_client.url, "Sec-Fetch-Site": "same-origin"}

    assert shared_client.get("/api/models", headers=headers).status == 403
    assert shared_client.post("/api/models/rollback", {"line": "default"}, headers=headers).status == 403
    assert shared_client.get("/api/models", headers=same_origin_headers).status == 200


def test_non_loopback_address_requires_a_configured_token(workspace):
    with pytest.raises(UserError, match="Set TAXASTREAM_TOKEN"), start_console_client(workspace, "0.0.0.0:0"):
        pass


def test_configured_token_protects_every_route_with_data(workspace, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, "sesame")
    with start_console_client(workspace) as client:
        for path in ("/api/models", "/api/images/a", "/reports/a.html", "/openapi.json"):
            assert client.get(path).status == 401
            assert client.get(path, headers={"Authorization": "Bearer s\xe9same"}).status == 401
        assert client.post("/v1/classify", b"x").status == 401
        assert client.post("/api/session", b"").status == 401

        sign_in_response = client.post("/api/session", b"", headers={"Authorization": "Bearer sesame"})
        set_cookie_header = sign_in_response.headers["Set-Cookie"]

        assert client.get("/api/models", headers={"Cookie": set_cookie_header.split(";")[0]}).status == 200
        assert "sesame" not in set_cookie_header
        assert "HttpOnly" in set_cookie_header


def test_stored_data_requires_the_generated_token_on_loopback(workspace):
    with start_console_client(workspace, is_signed_in=False) as client:
        for path in ("/api/models", "/api/overview", "/api/images/a", "/reports/a.html"):
            assert client.get(path).status == 401
        assert client.post("/api/models/rollback", {"line": "default"}).status == 401
        assert "No model named 'sea'" in client.post("/v1/classify", b"x", model="sea").error_message
        assert client.post("/v1/classify", b"x", headers={"Host": "rebound.example"}).status == 403
        assert "Set-Cookie" not in client.get("/", token="wrong\xe9").headers
        redirect = client.get("/", token=client.token)
    cookie = redirect.headers["Set-Cookie"].split(";")[0]

    assert (redirect.status, redirect.headers["Location"]) == (303, "/")
    assert client.token not in cookie
    with start_console_client(workspace, is_signed_in=False) as restarted_client:
        assert restarted_client.token == client.token
        assert restarted_client.get("/api/models", headers={"Cookie": cookie}).status == 200


def test_port_in_use_is_reported_with_its_remedy(workspace, shared_client):
    used_address = urlsplit(shared_client.url).netloc

    with (
        pytest.raises(UserError, match="choose another address"),
        start_console_client(workspace, used_address),
    ):
        pass


def test_oversized_content_length_is_rejected_before_the_body_is_sent(shared_client):
    request_head = (
        f"POST /v1/classify HTTP/1.1\r\nHost: localhost\r\nContent-Length: {MAX_IMAGE_BYTES + 1}\r\n\r\n"
    )

    with socket.create_connection(("127.0.0.1", urlsplit(shared_client.url).port), timeout=10) as connection:
        connection.sendall(request_head.encode())
        assert b" 413 " in connection.recv(100)


def test_oversized_chunked_body_is_rejected(shared_client):
    chunks = iter([bytes(MAX_IMAGE_BYTES), b"more"])

    assert shared_client.post("/v1/classify", chunks).status == 413
