"""The `[alerts]` section of the settings. docs/alerts.md describes each key."""

from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from taxastream.core.toml_files import StrictModel

HISTORY_DAYS = 28
_IMPLICIT_TLS_PORT = 465

Channel = Literal["webhook", "email"]
_EmailAddress = Annotated[str, Field(pattern=r"^[A-Za-z0-9._%+'=-]+@[A-Za-z0-9.-]+$")]
_TaxonName = Annotated[str, Field(pattern=r"\S")]
_Hours = Annotated[float, Field(gt=0, le=24 * 366)]


def is_loopback_host(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host.lower() == "localhost"


def validate_webhook_url(url: str) -> str:
    """Return `url`, or raise ValueError. The message omits the URL, whose path may be a secret."""
    with suppress(ValueError):
        parts = urlsplit(url)
        is_plain_ascii = url.isascii() and url.isprintable() and " " not in url
        has_credentials = "@" in parts.netloc
        is_http_endpoint = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        if is_plain_ascii and is_http_endpoint and not has_credentials:
            return url
    raise ValueError("a webhook is an http:// or https:// address in ASCII, with no user or password in it")


class EmailSettings(StrictModel):
    server: str = Field(pattern=r"^[A-Za-z0-9.:-]+$")
    port: int = Field(587, ge=1, lt=2**16)
    tls: Literal["starttls", "implicit"] | None = None
    ca_file: Path | None = None
    sender: _EmailAddress
    to: tuple[_EmailAddress, ...] = Field(min_length=1)

    @property
    def tls_mode(self) -> str | None:
        """`tls`, which defaults to implicit TLS on port 465, none on loopback, and STARTTLS elsewhere."""
        if self.tls:
            return self.tls
        if self.port == _IMPLICIT_TLS_PORT:
            return "implicit"
        return None if is_loopback_host(self.server) else "starttls"


class AbundanceLimit(StrictModel):
    taxon: _TaxonName
    above: float = Field(gt=0)
    """In the unit of the `abundance` column of `counts`."""
    measure: Literal["images", "cells", "biovolume"] = "images"
    deployments: tuple[str, ...] = ()
    """Empty means all deployments."""


class AlertSettings(StrictModel):
    webhook: Annotated[str, AfterValidator(validate_webhook_url)] | None = None
    webhook_env: str | None = Field(None, pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    """The environment variable that holds the webhook's URL, if that is a secret."""
    email: EmailSettings | None = None
    send_unscreened_frames: bool = False
    fresh_h: float = Field(48, ge=1, le=24 * HISTORY_DAYS / 2)
    silent_after_h: _Hours | dict[str, _Hours] | None = None
    """One timeout for all deployments, or one per deployment name."""
    limits: tuple[AbundanceLimit, ...] = ()
    watch: tuple[_TaxonName, ...] = ()
    blooms: bool = True
    bloom_factor: float = Field(5, ge=2)
    bloom_rank: Literal["kingdom", "phylum", "class", "order", "family", "genus", "species"] | None = None
    drift: bool = True

    @model_validator(mode="after")
    def _validate_single_webhook(self) -> Self:
        if self.webhook and self.webhook_env:
            raise ValueError("give webhook or webhook_env, not both")
        return self

    @property
    def rule_taxa(self) -> set[str]:
        """The taxa that `watch` and `limits` name."""
        return {*self.watch, *(limit.taxon for limit in self.limits)}

    @property
    def channels(self) -> list[Channel]:
        """The configured delivery channels."""
        channels: list[Channel] = []
        if self.webhook or self.webhook_env:
            channels.append("webhook")
        if self.email:
            channels.append("email")
        return channels
