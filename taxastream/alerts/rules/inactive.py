"""Finds limits and watches that cannot fire, where the lack of an alert would otherwise be misread."""

from collections.abc import Collection, Iterator, Sequence

from taxastream.alerts.episodes import AlertFiring, AlertKind, AlertResolved, AlertSubject, RuleResult
from taxastream.alerts.rules.inputs import RuleInputs
from taxastream.alerts.state import CheckProgress, DailyReading, build_limit_key
from taxastream.catalog.taxa import load_label_resolver
from taxastream.core.alert_settings import AbundanceLimit
from taxastream.core.workspace import SETTINGS_FILE, Workspace
from taxastream.domain.deployment import Deployments
from taxastream.models.registry import ModelRegistry
from taxastream.storage.query import open_connection
from taxastream_taxonomy.lineages import normalize_name

_FACTOR_COLUMNS = {"cells": "cells_per_image", "biovolume": "biovolume_um3"}
_MAX_LISTED_LABELS = 10


def find_unknown_names(
    workspace: Workspace, progress: CheckProgress, deployments: Deployments
) -> dict[AlertSubject, str]:
    """Return a message for each taxon and deployment that the alert settings name and nothing else does."""
    settings = workspace.settings.alerts
    messages = {}
    unmatched_taxa = settings.rule_taxa - set(progress.matched_taxa)
    for taxon, problem in _describe_unusable_taxa(workspace, unmatched_taxa).items():
        messages[AlertSubject(None, AlertKind.INACTIVE_RULE, taxon, "unknown taxon")] = (
            f"A limit or watch in {SETTINGS_FILE} names {taxon!r}, {problem}"
        )

    configured_names = {name for limit in settings.limits for name in limit.deployments}
    if isinstance(settings.silent_after_h, dict):
        configured_names.update(settings.silent_after_h)
    current_names = {
        former_name: name
        for name, deployment in deployments.items()
        for former_name in deployment.former_names
    }
    for name in sorted(configured_names - deployments.keys()):
        if name in current_names:
            cause = f"was renamed to {current_names[name]!r}"
        elif name not in progress.deployment_names:
            cause = "is not declared and has sent no recent image"
        else:
            continue
        messages[AlertSubject(None, AlertKind.INACTIVE_RULE, None, f"unknown deployment {name}")] = (
            f"[alerts] in {SETTINGS_FILE} names the deployment {name!r}, which {cause}, so that setting has "
            "no effect. Give a name that `taxastream deployments list` shows."
        )
    return messages


def evaluate_limit_applicability(
    inputs: RuleInputs, matched_taxa: Collection[str]
) -> Iterator[tuple[AlertSubject, RuleResult]]:
    """Yield a result that fires for each of the deployment's limits that its fresh readings cannot test.

    Args:
        matched_taxa: The taxa that cover a label at any deployment.
    """
    deployment = inputs.deployment
    fresh_readings = inputs.fresh_readings
    limits_by_key = {build_limit_key(limit): limit for limit in inputs.limits}
    for limit_key, limit in limits_by_key.items():
        has_amount = any(limit_key in reading.limit_amounts for reading in fresh_readings)
        is_matched_here = has_amount or limit.taxon in inputs.history.limit_taxa
        is_matched_only_elsewhere = limit.taxon in matched_taxa and not is_matched_here
        if is_matched_only_elsewhere and not limit.deployments:
            continue

        if not fresh_readings:
            problem = None
        elif any(reading.has_unclassified for reading in fresh_readings):
            problem = "cannot count unclassified images. `taxastream status` says how to classify them."
        elif is_matched_only_elsewhere:
            problem = "cannot fire: the model there has no class within that taxon. Correct `limits`."
        else:
            problem = _describe_missing_abundance(inputs, limit, fresh_readings)

        description = f"The limit on {limit.taxon!r} in {limit.measure} at {deployment.name}"
        result: RuleResult = None
        if problem:
            result = AlertFiring(f"{description} {problem}", inputs.now)
        elif has_amount:
            result = AlertResolved(f"{description} is in effect.")
        yield AlertSubject(deployment.name, AlertKind.INACTIVE_RULE, limit.taxon, limit.measure), result


def _describe_unusable_taxa(workspace: Workspace, candidate_taxa: Collection[str]) -> dict[str, str]:
    """Return a clause for each of `candidate_taxa` that is unknown, or has lost labels to a taxon change."""
    if not candidate_taxa:
        return {}
    manifests = ModelRegistry(workspace).load_manifests()
    with open_connection(workspace, ["taxa", "labels", "current_labels"]) as connection:
        resolver = load_label_resolver(connection, manifests)
        label_rows = connection.sql("SELECT DISTINCT label FROM labels WHERE label NOT NULL").fetchall()
    label_keys = {normalize_name(label) for (label,) in label_rows}
    problems = {}
    for taxon in sorted(candidate_taxa):
        if former_members := resolver.list_former_members(taxon):
            problems[taxon] = (
                f"which no longer covers {former_members[0]!r} after a rename or a merge. Name that taxon "
                "instead, or undo the change that `taxastream taxa history` lists."
            )
        elif not resolver.is_known_label(taxon) and normalize_name(taxon) not in label_keys:
            problems[taxon] = (
                "but no model, label or imported taxon has that name, so it raises no alert. Check its "
                "spelling against `taxastream counts --by all`."
            )
    return problems


def _describe_missing_abundance(
    inputs: RuleInputs, limit: AbundanceLimit, fresh_readings: Sequence[DailyReading]
) -> str | None:
    """Return why the abundance for `limit` is unknown or incomplete, or None if it is complete."""
    if not any(reading.effort for reading in fresh_readings):
        return (
            f"cannot fire: the effort at {inputs.deployment.name!r} is not known. `taxastream counts` says "
            "why; declare it with `taxastream deployments set`."
        )
    # The whole history is searched, so that a rare label does not raise and clear this every few days.
    limit_key = build_limit_key(limit)
    labels: set[str] = set()
    for reading in inputs.history.readings:
        labels.update(reading.labels_without_factor.get(limit_key, ()))
    if not labels:
        return None
    listed_labels = ", ".join(sorted(labels)[:_MAX_LISTED_LABELS])
    if len(labels) > _MAX_LISTED_LABELS:
        listed_labels += f" and {len(labels) - _MAX_LISTED_LABELS:,} more"
    return (
        f"cannot count {listed_labels}, for lack of a `{_FACTOR_COLUMNS[limit.measure]}` factor. "
        "Give the factor with `taxastream taxa import`."
    )
