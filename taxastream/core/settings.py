"""The schema of a workspace's optional `taxastream.toml`. docs/settings.md describes each key."""

import re
from datetime import UTC, datetime
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, field_validator

from taxastream.core.alert_settings import AlertSettings
from taxastream.core.names import validate_deployment_name
from taxastream.core.toml_files import StrictModel

MeanType = Literal["geometric", "arithmetic"]
DeploymentName = Annotated[str, AfterValidator(validate_deployment_name)]


class KafkaSettings(StrictModel):
    topic: str = Field("taxastream-images", pattern=r"^[A-Za-z0-9._-]{1,249}$")
    partitions: int = Field(4, ge=1, le=1000)
    security: Literal["PLAINTEXT", "SSL", "SASL_SSL"] = "PLAINTEXT"
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = "SCRAM-SHA-512"
    ca_file: Path | None = None
    certificate_file: Path | None = None
    """This client's certificate and key, for a broker that requires mutual TLS."""


class ServingSettings(StrictModel):
    batch_images: int = Field(512, ge=1, le=10_000)
    flush_interval_s: float = Field(1.0, gt=0, le=60)
    replicas: int | None = Field(None, ge=1)
    max_replicas: int | None = Field(None, ge=1)
    scale_up_after_s: float = Field(30, gt=0)
    cpus_per_replica: int | None = Field(None, ge=1)
    gpus_per_replica: float | None = Field(None, ge=0, le=1)
    consumers: int = Field(1, ge=1, le=64)
    monitor: str | None = None
    console: str | None = "127.0.0.1:8765"
    keep_frames_whole: bool = False
    embed: bool = True

    @field_validator("monitor", "console")
    @classmethod
    def _validate_listen_address(cls, address: str) -> str | None:
        if not address:
            return None
        match = re.fullmatch(r"([\d.]+):(\d+)", address)
        if not (match and IPv4Address(match[1]) and 0 < int(match[2]) < 2**16):
            raise ValueError('write an IPv4 address and a port, like "127.0.0.1:9464"')
        return address


class RetrainSettings(StrictModel):
    schedule: str | None = None
    after_labels: int | None = Field(None, ge=1)
    minutes: float = Field(15, gt=0, lt=1e7)
    data: Path | None = None
    validation: Path | None = None
    unattended: bool = False

    @field_validator("schedule")
    @classmethod
    def _validate_cron_schedule(cls, schedule: str) -> str:
        from cronsim import CronSim, CronSimError

        try:
            next(CronSim(schedule, datetime.now(UTC)))
        except (CronSimError, StopIteration) as error:
            raise ValueError(
                f'{error or "it matches no date"}; write five cron fields, like "0 3 * * SUN"'
            ) from error
        return schedule


class Settings(StrictModel):
    mean: MeanType | None = None
    taxon_error_rate: float = Field(0.01, gt=0, le=0.5)
    storage: str | None = Field(None, pattern=r"^s3://[a-z0-9.-]+(/[\w.-]+)*/?$")
    keep_images_days: int | None = Field(None, ge=1)
    cascade: bool = True
    audit_share: float = Field(0.02, ge=0, le=1)
    detection_threshold: float | None = Field(None, gt=0, le=1)
    watch_settle_s: float = Field(5.0, gt=0, le=3600)
    kafka: KafkaSettings = KafkaSettings()
    serving: ServingSettings = ServingSettings()
    retrain: RetrainSettings = RetrainSettings()
    alerts: AlertSettings = AlertSettings()
