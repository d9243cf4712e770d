"""Evaluates every rule against the stored histories, and raises or clears the alerts."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta

from taxastream.alerts.drift.detector import DRIFT_KINDS, DriftDetector
from taxastream.alerts.episodes import (
    Alert,
    AlertFiring,
    AlertKind,
    AlertResolved,
    AlertSubject,
    EpisodeLog,
    RuleResult,
)
from taxastream.alerts.evidence import select_evidence
from taxastream.alerts.rules.abundance import AbundanceRules
from taxastream.alerts.rules.imagery import evaluate_drift, evaluate_model_domain
from taxastream.alerts.rules.inactive import evaluate_limit_applicability, find_unknown_names
from taxastream.alerts.rules.inputs import RuleInputs
from taxastream.alerts.rules.presence import evaluate_silence, evaluate_watched_taxon
from taxastream.alerts.sessions import MAX_CAPTURE_LEAD, CheckContext
from taxastream.alerts.state import CheckProgress, DeploymentHistory
from taxastream.core.logging import logger
from taxastream.domain.deployment import Deployment, Deployments

_NOTICE_LIFETIME = timedelta(days=7)


def evaluate_all_rules(context: CheckContext, progress: CheckProgress, deployments: Deployments) -> list[str]:
    """Raise and clear alerts, and return the ids of those that changed."""
    evaluator = _RuleEvaluator(context, progress, deployments)
    evaluator.report_unknown_names()
    for deployment in evaluator.list_monitored_deployments():
        evaluator.apply_deployment_rules(deployment)
    evaluator.clear_uncovered_alerts()
    return evaluator.episodes.changed_alert_ids


class _RuleEvaluator:
    def __init__(self, context: CheckContext, progress: CheckProgress, deployments: Deployments) -> None:
        self._context = context
        self._workspace = context.workspace
        self._progress = progress
        self._deployments = deployments
        self.episodes = EpisodeLog(context.workspace, context.now)
        # The subjects that some rule has evaluated, whatever its result.
        self._covered_keys: set[str] = set()

    def report_unknown_names(self) -> None:
        """Raise an alert for each taxon or deployment that only the alert settings name."""
        messages = find_unknown_names(self._workspace, self._progress, self._deployments)
        for subject, message in messages.items():
            self._covered_keys.add(subject.key)
            if not self.episodes.has_open_alert(subject):
                logger.warning(message)
                self.episodes.raise_alert(subject, AlertFiring(message, self._context.now))

    def list_monitored_deployments(self) -> list[Deployment]:
        """Return the deployments with a history that are not renamed, excluded or long since ended."""
        former_names = {name for deployment in self._deployments.values() for name in deployment.former_names}
        monitored_deployments = []
        for name in self._progress.deployment_names:
            deployment = self._deployments[name]
            is_renamed = name in former_names and name not in self._deployments
            has_ended = (
                deployment.end and deployment.convert_to_utc(deployment.end) < self._context.fresh_since
            )
            if not (is_renamed or deployment.excluded or has_ended):
                monitored_deployments.append(deployment)
        return monitored_deployments

    def apply_deployment_rules(self, deployment: Deployment) -> None:
        history = DeploymentHistory.load_state(self._workspace, deployment.name)
        inputs = RuleInputs(deployment, history, self._workspace.settings.alerts, self._context.now)
        for subject, result in self._evaluate_deployment_rules(inputs):
            self._covered_keys |= self.episodes.list_subject_keys(subject)
            is_open = self.episodes.has_open_alert(subject)
            if isinstance(result, AlertResolved) and is_open:
                self.episodes.clear_subject(subject, result)
            elif isinstance(result, AlertFiring) and not is_open:
                if subject.kind == AlertKind.INACTIVE_RULE:
                    logger.warning(result.message)
                else:
                    result = replace(result, evidence=select_evidence(self._context, inputs, subject, result))
                self.episodes.raise_alert(subject, result)

    def clear_uncovered_alerts(self) -> None:
        """Clear the open alerts that no rule has evaluated, where their cause is known to be gone."""
        for alert in self.episodes.list_open_alerts():
            if alert.subject_key in self._covered_keys:
                continue
            if resolution := self._evaluate_uncovered_alert(alert):
                self.episodes.clear_alert(alert.subject_key, resolution)

    def _evaluate_deployment_rules(self, inputs: RuleInputs) -> Iterator[tuple[AlertSubject, RuleResult]]:
        """Yield lazily: the caller applies each result before the next rule reads the episodes."""
        name = inputs.deployment.name
        subject = AlertSubject(name, AlertKind.SILENCE)
        yield subject, evaluate_silence(inputs, self.episodes.get_latest_alert(subject))
        yield AlertSubject(name, AlertKind.OUT_OF_DOMAIN), evaluate_model_domain(inputs)
        yield from evaluate_limit_applicability(inputs, self._progress.matched_taxa)

        abundance_rules = AbundanceRules(inputs)
        for limit in inputs.limits:
            subject = AlertSubject(name, AlertKind.LIMIT, limit.taxon, f"{limit.above} {limit.measure}")
            yield (
                subject,
                abundance_rules.evaluate_limit(limit, self._get_latest_or_clear_future_alert(subject)),
            )
        if inputs.settings.blooms:
            for taxon in abundance_rules.list_bloom_candidates(self._list_open_blooms(name)):
                subject = AlertSubject(name, AlertKind.BLOOM, taxon)
                yield (
                    subject,
                    abundance_rules.evaluate_bloom(taxon, self._get_latest_or_clear_future_alert(subject)),
                )

        for taxon in inputs.settings.watch:
            subject = AlertSubject(name, AlertKind.SIGHTING, taxon)
            yield (
                subject,
                evaluate_watched_taxon(inputs, taxon, self._get_latest_or_clear_future_alert(subject)),
            )
        if inputs.settings.drift:
            detector = DriftDetector.load_state(self._workspace, name)
            for kind in DRIFT_KINDS:
                yield AlertSubject(name, kind), evaluate_drift(inputs, detector, kind)

    def _list_open_blooms(self, deployment_name: str) -> list[Alert]:
        """Return each under its stored name, which may be of a rank, and under that name's current one."""
        return [
            replace(alert, taxon=taxon)
            for alert in self.episodes.list_open_alerts()
            if alert.deployment == deployment_name and alert.kind == AlertKind.BLOOM and alert.taxon
            for taxon in (alert.taxon, self.episodes.taxon_names.get_current_name(alert.taxon))
        ]

    def _get_latest_or_clear_future_alert(self, subject: AlertSubject) -> Alert | None:
        """Return the latest episode, unless it lies in the future because the system clock stepped back.

        Such an episode would suppress every new alert until the clock caught up, so it is cleared if open.
        """
        alert = self.episodes.get_latest_alert(subject)
        if alert is None or alert.observed_at <= self._context.now + MAX_CAPTURE_LEAD:
            return alert
        if alert.is_open:
            message = "Closed without evaluation: the system clock was set back to before this alert."
            self.episodes.clear_subject(subject, AlertResolved(message, should_notify=False))
        return None

    def _evaluate_uncovered_alert(self, alert: Alert) -> AlertResolved | None:
        if alert.kind == AlertKind.NOTICE:
            has_expired = abs(self._context.now - alert.raised_at) > _NOTICE_LIFETIME
            return AlertResolved("The notice has expired.", should_notify=False) if has_expired else None
        if alert.kind == AlertKind.INACTIVE_RULE and not alert.deployment:
            return AlertResolved("The name is now known, or is no longer in the alert settings.")
        if alert.deployment not in self._progress.deployment_names:
            # Without a history of the deployment, as on another host, the alert's cause may persist.
            return None
        description = f"The {alert.kind} alert"
        if alert.taxon:
            description += f" of {alert.taxon}"
        return AlertResolved(
            f"{description} at {alert.deployment} is closed: its rule or its deployment has ended."
        )
