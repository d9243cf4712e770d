"""Notifications reach a webhook and a mail server on loopback once, with no person and no secret in them."""

import base64
import email.policy
import io
import json
import shutil
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import cache
from http.server import BaseHTTPRequestHandler
from socketserver import StreamRequestHandler, TCPServer

import pytest
from PIL import Image

from infra.simulated_files import create_noise_image, encode_image
from taxastream.alerts.checker import check_alerts, raise_notice
from taxastream.alerts.delivery import deliver_notifications, send_test_notification
from taxastream.alerts.episodes import AlertFiring, AlertKind, AlertSubject, EpisodeLog
from taxastream.analytics.selection import Selection
from taxastream.core.alert_settings import EmailSettings
from taxastream.core.workspace import Workspace
from taxastream.domain.records import PersonLabel
from taxastream.review.audits import draw_audit
from taxastream.review.label_store import store_labels
from tests.support.alerts import read_alert_rows, write_alert_settings
from tests.support.commands import invoke_command, read_command_rows
from tests.support.environment import skip_or_fail
from tests.support.exports import store_detector_checks
from tests.support.tables import append_rows, store_predictions

WATCH_SETTING = 'watch = ["daphnia"]\n'


class WebhookServer(TCPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), WebhookHandler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.settings_text = f'webhook = "{self.url}/hook"\n'
        self.response_status = 200
        self.paths_and_authorizations = []
        self.accepted_bodies = []


class WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.paths_and_authorizations.append((self.path, self.headers["Authorization"]))
        if self.server.response_status == 200:
            self.server.accepted_bodies.append(json.loads(body))
        # The reason phrase echoes the secrets, which the client must not store.
        self.send_response(self.server.response_status, f"{self.path} {self.headers['Authorization']}")
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    # A client that followed a redirect would use GET.
    do_GET = do_POST

    def log_message(self, format, *arguments):
        pass


class MailServer(TCPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), SmtpHandler)
        self.settings_text = (
            f'[alerts.email]\nserver = "127.0.0.1"\nport = {self.server_address[1]}\n'
            'sender = "lake@example.org"\nto = ["ops@example.org"]\n'
        )
        self.tls_context = None
        self.verbs_and_encryption = []
        self.accepted_messages = []


class SmtpHandler(StreamRequestHandler):
    def handle(self):
        self.send_reply("220 ready")
        while command := self.rfile.readline().decode().strip():
            verb = command.split()[0].upper()
            self.server.verbs_and_encryption.append((verb, isinstance(self.request, ssl.SSLSocket)))
            match verb:
                case "EHLO":
                    tls_extension = "250-STARTTLS\r\n" if self.server.tls_context else ""
                    self.send_reply(f"250-here\r\n{tls_extension}250 AUTH PLAIN")
                case "STARTTLS":
                    self.send_reply("220 continue")
                    self.request = self.server.tls_context.wrap_socket(self.request, server_side=True)
                    self.setup()
                case "AUTH":
                    _, user, password = base64.b64decode(command.split()[2]).decode().split("\0")
                    self.send_reply(
                        "235 welcome" if (user, password) == ("me", "right") else f"535 not {password}"
                    )
                case "DATA":
                    self.send_reply("354 continue")
                    content = b"".join(iter(self.rfile.readline, b".\r\n"))
                    self.server.accepted_messages.append(
                        email.message_from_bytes(content, policy=email.policy.default)
                    )
                    self.send_reply("250 accepted")
                case _:
                    self.send_reply("250 ok")

    def send_reply(self, text):
        self.request.sendall(f"{text}\r\n".encode())


@contextmanager
def serve_in_thread(server):
    with server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def webhook():
    with serve_in_thread(WebhookServer()) as server:
        yield server


@pytest.fixture
def mail_server():
    with serve_in_thread(MailServer()) as server:
        yield server


def open_with_alert_settings(workspace_root, toml_text):
    write_alert_settings(workspace_root, toml_text)
    return Workspace.open(workspace_root)


@cache
def encode_geotagged_jpeg():
    """Return a picture that is larger than a thumbnail, with a position in its comment."""
    return encode_image(create_noise_image(size=(400, 300)), comment="46.1 N")


def store_geotagged_images(workspace, deployment_name, images, **shared_columns):
    image_ids = store_predictions(workspace, deployment_name, images, **shared_columns)
    image_rows = [{"image_id": image_id, "bytes": encode_geotagged_jpeg()} for image_id in image_ids]
    append_rows(workspace, "images", image_rows)
    return image_ids


def raise_silence_alert(workspace, now):
    EpisodeLog(workspace, now).raise_alert(
        AlertSubject("lake", AlertKind.SILENCE), AlertFiring("silent", now)
    )


def create_server_tls_context(directory):
    """Write a self-signed certificate for 127.0.0.1 to server.pem, and return a context that presents it."""
    if not shutil.which("openssl"):
        skip_or_fail("openssl is needed to create a certificate")
    command = (
        "openssl req -x509 -newkey ed25519 -nodes -keyout key.pem -out server.pem -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "server.pem", directory / "key.pem")
    return context


def test_alert_and_its_all_clear_arrive_once_with_thumbnails(workspace, webhook, mail_server):
    workspace = open_with_alert_settings(
        workspace, WATCH_SETTING + webhook.settings_text + mail_server.settings_text
    )
    deployment_name = "Zürich =?utf-8?q?=0ABcc:_x@example.org?="
    [image_id] = store_geotagged_images(workspace, deployment_name, [(datetime.now(UTC), "daphnia")])

    with ThreadPoolExecutor() as pool:
        assert sorted(map(len, pool.map(check_alerts, [workspace] * 2))) == [0, 1]
    store_labels(workspace, {image_id: [PersonLabel("dirt")]}, "import")
    check_alerts(workspace)

    assert [(body["event"], body["deployment"]) for body in webhook.accepted_bodies] == [
        ("raised", deployment_name),
        ("cleared", deployment_name),
    ]
    [evidence] = webhook.accepted_bodies[0]["evidence"]
    jpeg = base64.b64decode(evidence["jpeg_base64"])
    assert evidence["image_id"] == image_id
    assert Image.open(io.BytesIO(jpeg)).size == (320, 240)
    assert b"46.1 N" not in jpeg

    raised_mail, cleared_mail = mail_server.accepted_messages
    assert [part.get_content() for part in raised_mail.iter_attachments()] == [jpeg]
    assert "Zürich" in raised_mail["Subject"]
    assert "\n" not in raised_mail["Subject"]
    assert deployment_name in raised_mail.get_body().get_content()
    assert cleared_mail["In-Reply-To"] == raised_mail["Message-ID"]


def test_no_frame_that_may_show_a_person_is_sent(workspace, webhook):
    workspace = open_with_alert_settings(workspace, WATCH_SETTING + webhook.settings_text)
    now = datetime.now(UTC)
    detected = {"boxes_id": "detected"}
    # Each frame's age in hours, its label and its other columns.
    frames = {
        "public": (1, "daphnia", detected),
        "unscreened": (2, "daphnia", {}),
        "person box": (3, "daphnia", detected | {"other_boxes": [{"kind": "person"}]}),
        "runner-up": (
            4,
            "daphnia",
            detected | {"top_labels": ["daphnia", "human"], "top_probabilities": [0.8, 0.2]},
        ),
        "in a burst": (5, "daphnia", detected),
        "person": (5.001, "human", detected),
        "labelled later": (25, "daphnia", detected),
    }
    images = [(now - timedelta(hours=age_h), label, columns) for age_h, label, columns in frames.values()]
    ids = dict(
        zip(frames, store_geotagged_images(workspace, "ridge", images, instrument="camera"), strict=True)
    )
    store_detector_checks(workspace, {image_id: () for name, image_id in ids.items() if name != "unscreened"})

    webhook.response_status = 500
    [alert] = check_alerts(workspace, now).to_pylist()
    assert alert["evidence"] == [ids["public"], ids["unscreened"], ids["labelled later"]]

    store_labels(workspace, {ids["labelled later"]: [PersonLabel("Homo sapiens")]}, "import")
    webhook.response_status = 200
    deliver_notifications(workspace, now + timedelta(minutes=2))
    has_thumbnail = {
        entry["image_id"]: bool(entry["jpeg_base64"]) for entry in webhook.accepted_bodies[0]["evidence"]
    }
    assert has_thumbnail == {ids["public"]: True, ids["unscreened"]: False}


@pytest.mark.parametrize("is_drawn_before_alert", [True, False])
def test_no_image_that_is_pending_in_a_blind_audit_is_sent(workspace, webhook, is_drawn_before_alert):
    workspace = open_with_alert_settings(workspace, WATCH_SETTING + webhook.settings_text)
    now = datetime.now(UTC)
    store_geotagged_images(workspace, "lake", [(now, "daphnia")])
    if not is_drawn_before_alert:
        webhook.response_status = 500
        assert check_alerts(workspace, now)["evidence"].to_pylist() != [[]]
    draw_audit(workspace, Selection(by="all"), 1, seed=0)
    webhook.response_status = 200

    check_alerts(workspace, now + timedelta(minutes=2))

    assert [(body["taxon"], body["evidence"]) for body in webhook.accepted_bodies] == [("daphnia", [])]


@pytest.mark.parametrize("failure_status", [302, 503])
def test_failed_notification_is_retried_and_its_secrets_are_not_stored(
    tmp_path, webhook, mail_server, failure_status, monkeypatch, caplog
):
    monkeypatch.setenv("HOOK", f"{webhook.url}/SECRET")
    monkeypatch.setenv("TAXASTREAM_WEBHOOK_TOKEN", "SECRET")
    workspace = open_with_alert_settings(tmp_path, f'webhook_env = "HOOK"\n{mail_server.settings_text}')
    webhook.response_status = failure_status
    for _ in range(2):
        raise_notice(workspace, "v2 passed", "Promote it.")
        check_alerts(workspace)

    assert webhook.paths_and_authorizations == [("/SECRET", "Bearer SECRET")]
    [alert] = read_alert_rows(tmp_path)
    assert str(failure_status) in alert["delivery_error"]
    assert "SECRET" not in f"{alert} {caplog.text}"

    webhook.response_status = 200
    for delay_min in (2, 200):
        check_alerts(workspace, datetime.now(UTC) + timedelta(minutes=delay_min))
    assert [body["text"] for body in webhook.accepted_bodies] == ["Promote it."]
    assert len(mail_server.accepted_messages) == 1


def test_retry_is_not_postponed_by_a_clock_that_stepped_back(tmp_path, webhook):
    workspace = open_with_alert_settings(tmp_path, webhook.settings_text)
    now = datetime.now(UTC)
    raise_silence_alert(workspace, now)
    webhook.response_status = 500
    deliver_notifications(workspace, now)
    webhook.response_status = 200

    assert deliver_notifications(workspace, now - timedelta(days=30)) is None
    assert [body["text"] for body in webhook.accepted_bodies] == ["silent"]


def test_concurrent_senders_send_once(tmp_path, webhook):
    workspace = open_with_alert_settings(tmp_path, webhook.settings_text)
    now = datetime.now(UTC)
    raise_silence_alert(workspace, now)

    with ThreadPoolExecutor() as pool:
        list(pool.map(deliver_notifications, [workspace] * 4, [now] * 4))

    assert len(webhook.accepted_bodies) == 1


def test_password_is_sent_only_through_tls_to_a_trusted_server(tmp_path, mail_server, monkeypatch):
    assert EmailSettings(server="mail.example.org", sender="a@b", to=("a@b",)).tls_mode == "starttls"
    monkeypatch.setenv("TAXASTREAM_SMTP_USER", "me")
    monkeypatch.setenv("TAXASTREAM_SMTP_PASSWORD", "SECRET")
    settings_text = f'{mail_server.settings_text}tls = "starttls"\n'
    workspace = open_with_alert_settings(tmp_path, settings_text)
    assert "does not offer STARTTLS" in send_test_notification(workspace)["email"]

    mail_server.tls_context = create_server_tls_context(tmp_path)
    assert "not trusted" in send_test_notification(workspace)["email"]

    workspace = open_with_alert_settings(tmp_path, f'{settings_text}ca_file = "server.pem"')
    login_error = send_test_notification(workspace)["email"]
    assert "refused the login" in login_error
    assert "SECRET" not in login_error

    monkeypatch.setenv("TAXASTREAM_SMTP_PASSWORD", "right")
    assert send_test_notification(workspace) == {}
    assert len(mail_server.accepted_messages) == 1
    assert {
        is_encrypted for verb, is_encrypted in mail_server.verbs_and_encryption if verb in ("AUTH", "DATA")
    } == {True}


def test_alert_commands_test_check_and_list(workspace, webhook):
    assert "names no webhook" in invoke_command(workspace, "alerts", "test", should_succeed=False).stderr
    write_alert_settings(workspace, WATCH_SETTING + webhook.settings_text)
    store_geotagged_images(workspace, "lake", [(datetime.now(UTC), "daphnia")])

    invoke_command(workspace, "alerts", "test")
    assert "daphnia was seen at lake" in invoke_command(workspace, "alerts", "check").stdout

    [alert] = read_command_rows(workspace, "alerts", "list", "--open", "--deployment", "lake")
    assert (
        [body["kind"] for body in webhook.accepted_bodies] == ["test", alert["kind"]] == ["test", "sighting"]
    )
    assert read_command_rows(workspace, "alerts", "list", "--deployment", "pond") == []
