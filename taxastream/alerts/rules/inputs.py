"""What every rule of one deployment reads."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from taxastream.alerts.state import DailyReading, DeploymentHistory
from taxastream.core.alert_settings import AbundanceLimit, AlertSettings
from taxastream.domain.deployment import Deployment


@dataclass(frozen=True)
class RuleInputs:
    deployment: Deployment
    history: DeploymentHistory
    settings: AlertSettings
    now: datetime

    @property
    def fresh_since(self) -> datetime:
        """The earliest capture time that may raise an alert, so that loading an archive raises none."""
        return self.now - timedelta(hours=self.settings.fresh_h)

    @property
    def limits(self) -> list[AbundanceLimit]:
        """The configured limits that apply to this deployment."""
        return [
            limit
            for limit in self.settings.limits
            if not limit.deployments or self.deployment.name in limit.deployments
        ]

    @property
    def fresh_readings(self) -> list[DailyReading]:
        """The readings from the local day of `fresh_since` on."""
        first_fresh_day = self.deployment.convert_to_local(self.fresh_since).date()
        return [reading for reading in self.history.readings if reading.day >= first_fresh_day]
