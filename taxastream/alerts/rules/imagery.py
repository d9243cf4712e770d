"""The rules for imagery that lies outside its model's domain, or has drifted from its own reference."""

from datetime import UTC, datetime

from taxastream.alerts.drift.detector import DriftDetector
from taxastream.alerts.episodes import AlertFiring, AlertKind, AlertResolved, RuleResult
from taxastream.alerts.rules.inputs import RuleInputs

_DRIFT_FIRING_MESSAGES = {
    AlertKind.IMAGE_DRIFT: (
        "The images of {name} have changed: {description}. Check the lens, the focus and the light. "
        "If the change is meant, run `taxastream alerts accept` for this deployment."
    ),
    AlertKind.COMMUNITY_DRIFT: (
        "The community at {name} seems to have changed, with no sign of a fault: {description}. "
        "Review some of these images, as the counts may be off."
    ),
}
_DRIFT_RESOLVED_MESSAGES = {
    AlertKind.IMAGE_DRIFT: "The images of {name} look as usual again.",
    AlertKind.COMMUNITY_DRIFT: "The model's agreement and novelty at {name} are as usual again.",
}


def evaluate_model_domain(inputs: RuleInputs) -> RuleResult:
    """Fire while fresh images count as unidentified, since their labels can raise no other alert."""
    name = inputs.deployment.name
    history = inputs.history
    resolution = AlertResolved(f"The images of {name} no longer lie outside their model's domain.")
    if not history.out_of_domain_models:
        return resolution
    if history.last_out_of_domain_at and history.last_out_of_domain_at >= inputs.fresh_since:
        message = (
            f"The images of {name} lie outside the domain of the model "
            f"{', '.join(sorted(history.out_of_domain_models))}. They count as unidentified, so the model's "
            "labels raise no limit, bloom or sighting there. Choose a model for such images with "
            "`taxastream deployments set NAME model=...`, or label some and retrain."
        )
        return AlertFiring(message, history.last_out_of_domain_at)
    return resolution if history.has_images_since(inputs.fresh_since) else None


def evaluate_drift(inputs: RuleInputs, detector: DriftDetector, kind: AlertKind) -> RuleResult:
    name = inputs.deployment.name
    alarm = detector.get_strongest_alarm(kind)
    if alarm is None:
        has_recovered = kind in detector.recovered_kinds
        return AlertResolved(_DRIFT_RESOLVED_MESSAGES[kind].format(name=name)) if has_recovered else None

    observed_at = datetime.fromtimestamp(detector.window[-1].time_s if detector.window else 0, UTC)
    if observed_at < inputs.fresh_since:
        return None
    return AlertFiring(
        _DRIFT_FIRING_MESSAGES[kind].format(name=name, description=alarm.description),
        observed_at,
        evidence=[observation.image_id for observation in alarm.observations],
        value=alarm.strength,
        threshold=1,
    )
