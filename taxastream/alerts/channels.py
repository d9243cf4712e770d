"""Sends one notification by webhook or by e-mail.

An error message never quotes an address, a secret or a server's reply, which could echo either.
"""

import base64
import http.client
import json
import os
import smtplib
import ssl
import urllib.error
import urllib.request
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import datetime
from email.message import EmailMessage
from email.utils import formatdate
from pathlib import Path
from urllib.parse import urlsplit

from taxastream.alerts.episodes import Alert, AlertEvent
from taxastream.core.alert_settings import (
    AlertSettings,
    EmailSettings,
    is_loopback_host,
    validate_webhook_url,
)
from taxastream.core.logging import logger
from taxastream.core.workspace import Workspace

_TOKEN_VARIABLE = "TAXASTREAM_WEBHOOK_TOKEN"
_SMTP_USER_VARIABLE = "TAXASTREAM_SMTP_USER"
_SMTP_PASSWORD_VARIABLE = "TAXASTREAM_SMTP_PASSWORD"
_TIMEOUT_S = 15
_MAX_SUBJECT_LENGTH = 200


class DeliveryError(Exception):
    """A channel failed. The message is safe to store and to log."""


@dataclass(frozen=True)
class Notification:
    event: AlertEvent
    alert: Alert
    thumbnails: Mapping[str, bytes | None]
    """A small JPEG by image id, or None where it is withheld or has expired."""

    @property
    def idempotency_key(self) -> str:
        return f"{self.alert.alert_id}-{self.event}"

    @property
    def text(self) -> str | None:
        return self.alert.all_clear if self.event == AlertEvent.CLEARED else self.alert.message


def send_notification(workspace: Workspace, channel: str, notification: Notification) -> None:
    """Send `notification` on a configured `channel`, or raise `DeliveryError`."""
    settings = workspace.settings.alerts
    try:
        if channel == "webhook":
            _post_to_webhook(settings, notification)
        else:
            assert settings.email is not None
            _send_email(settings.email, workspace.root, notification)
    except (OSError, ValueError, http.client.HTTPException) as error:
        if isinstance(error, urllib.error.HTTPError):
            error.close()
        # The original exception may quote a secret, so it is not chained.
        raise DeliveryError(_describe_transport_error(error)) from None


def _describe_transport_error(error: BaseException) -> str:
    if isinstance(error, urllib.error.HTTPError):
        if 300 <= error.code < 400:
            return f"it answered {error.code}, and redirects are not followed. Give the final address."
        return f"it answered {error.code}. Check its address and {_TOKEN_VARIABLE}."
    if isinstance(error, urllib.error.URLError) and isinstance(error.reason, OSError):
        error = error.reason
    match error:
        case smtplib.SMTPAuthenticationError():
            return f"the server refused the login. Check {_SMTP_USER_VARIABLE} and {_SMTP_PASSWORD_VARIABLE}."
        case smtplib.SMTPNotSupportedError():
            return "the server does not offer STARTTLS, or a login. Check `port` and `tls`."
        case smtplib.SMTPRecipientsRefused():
            return "the server refused every recipient. Check `to`."
        case smtplib.SMTPResponseException():
            return f"the server answered {error.smtp_code}. Check `sender`, and the server's log."
        case ssl.SSLCertVerificationError():
            return "the server's certificate is not trusted. Check its name, and `ca_file` or SSL_CERT_FILE."
    cause = getattr(error, "strerror", None) or type(error).__name__
    return f"{cause}. Check the address in [alerts], and that the server is up."


class _RedirectRefusingHandler(urllib.request.HTTPRedirectHandler):
    """Makes a redirect an `HTTPError`, so that the token goes only to the configured address."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def _post_to_webhook(settings: AlertSettings, notification: Notification) -> None:
    url = _get_webhook_url(settings)
    url_parts = urlsplit(url)
    is_loopback = is_loopback_host(url_parts.hostname or "")
    headers = {
        "Content-Type": "application/json",
        "Idempotency-Key": notification.idempotency_key,
        "User-Agent": "taxastream",
    }
    if token := os.environ.get(_TOKEN_VARIABLE, "").strip():
        if not is_loopback and url_parts.scheme != "https":
            raise DeliveryError(
                f"{_TOKEN_VARIABLE} would cross the network unencrypted. Give an https:// address."
            )
        headers["Authorization"] = f"Bearer {token}"

    # An empty mapping disables the proxies of the environment, and None uses them.
    proxy_handler = urllib.request.ProxyHandler({} if is_loopback else None)
    opener = urllib.request.build_opener(_RedirectRefusingHandler, proxy_handler)
    request = urllib.request.Request(url, _encode_webhook_body(notification), headers)
    opener.open(request, timeout=_TIMEOUT_S).close()


def _get_webhook_url(settings: AlertSettings) -> str:
    url = settings.webhook or os.environ.get(settings.webhook_env or "", "").strip()
    try:
        return validate_webhook_url(url)
    except ValueError as error:
        raise DeliveryError(f"the variable named by `webhook_env` is unset or invalid: {error}.") from None


def _encode_webhook_body(notification: Notification) -> bytes:
    alert = notification.alert
    evidence = [
        {"image_id": image_id, "jpeg_base64": base64.b64encode(jpeg).decode() if jpeg else None}
        for image_id, jpeg in notification.thumbnails.items()
    ]
    body = {
        "event": notification.event,
        "text": notification.text,
        "alert_id": alert.alert_id,
        "deployment": alert.deployment,
        "kind": alert.kind,
        "taxon": alert.taxon,
        "value": alert.value,
        "threshold": alert.threshold,
        "unit": alert.unit,
        "observed_at": alert.observed_at,
        "raised_at": alert.raised_at,
        "cleared_at": alert.cleared_at,
        "evidence": evidence,
    }
    return json.dumps(body, default=datetime.isoformat).encode()


def _send_email(settings: EmailSettings, workspace_root: Path, notification: Notification) -> None:
    message = _build_email(settings, notification)
    tls_context = _create_tls_context(settings, workspace_root)
    server: smtplib.SMTP
    if settings.tls_mode == "implicit":
        server = smtplib.SMTP_SSL(settings.server, settings.port, timeout=_TIMEOUT_S, context=tls_context)
    else:
        server = smtplib.SMTP(settings.server, settings.port, timeout=_TIMEOUT_S)
    with closing(server):
        if settings.tls_mode == "starttls":
            server.starttls(context=tls_context)
        if user := os.environ.get(_SMTP_USER_VARIABLE):
            server.login(user, os.environ.get(_SMTP_PASSWORD_VARIABLE, ""))
        if refused_recipients := server.send_message(message):
            logger.warning(
                f"The mail server refused {', '.join(refused_recipients)}. Correct `to` in [alerts.email]."
            )
        # The server has accepted the message, so a failed QUIT must not cause a retry.
        with suppress(OSError):
            server.quit()


def _create_tls_context(settings: EmailSettings, workspace_root: Path) -> ssl.SSLContext:
    if settings.ca_file is None:
        return ssl.create_default_context()
    ca_path = workspace_root / settings.ca_file.expanduser()
    if not ca_path.is_file():
        raise DeliveryError(f"there is no file {ca_path}. Correct `ca_file`.")
    return ssl.create_default_context(cafile=ca_path)


def _build_email(settings: EmailSettings, notification: Notification) -> EmailMessage:
    message = EmailMessage()
    message["Subject"] = _format_email_subject(notification)
    message["From"] = settings.sender
    message["To"] = ", ".join(settings.to)
    message["Date"] = formatdate(usegmt=True)
    message["Auto-Submitted"] = "auto-generated"
    message["Message-ID"] = f"<{notification.idempotency_key}@taxastream.invalid>"
    if notification.event == AlertEvent.CLEARED:
        message["In-Reply-To"] = f"<{notification.alert.alert_id}-{AlertEvent.RAISED}@taxastream.invalid>"

    image_lines = "".join(f"\nImage {image_id}" for image_id in notification.thumbnails)
    message.set_content(f"{notification.text}\n{image_lines}", cte="quoted-printable")
    for image_id, jpeg in notification.thumbnails.items():
        if jpeg:
            message.add_attachment(jpeg, "image", "jpeg", filename=f"{image_id}.jpg")
    return message


def _format_email_subject(notification: Notification) -> str:
    alert = notification.alert
    prefix = "All clear: " if notification.event == AlertEvent.CLEARED else ""
    topic = ", ".join(part for part in (alert.kind, alert.taxon, alert.deployment) if part)
    subject = f"[taxastream] {prefix}{topic}"
    # A line break would start another header, and a mail reader may decode "=?" into one.
    printable_subject = "".join(character if character.isprintable() else " " for character in subject)
    return printable_subject.replace("=?", "= ?")[:_MAX_SUBJECT_LENGTH]
