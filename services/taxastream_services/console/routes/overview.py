"""The overview page, and the choices that every page offers."""

from dataclasses import asdict

from fastapi import APIRouter

from taxastream.core.clock import SYSTEM_CLOCK
from taxastream.review.overview import (
    DeploymentSummary,
    list_frame_model_names,
    list_open_alerts,
    summarize_deployments,
)
from taxastream_services.console.state import JsonObject, State
from taxastream_taxonomy.lineages import RANKS

router = APIRouter(prefix="/api")

_MAX_REJECT_REASONS = 3


@router.get("/choices")
def get_page_choices(state: State) -> JsonObject:
    context = state.context
    summaries = summarize_deployments(context)
    trained_names = context.registry.list_model_names()
    waiting_names = {summary.model_name for summary in summaries if summary.activity.image_count}
    return {
        "workspace": state.workspace.root.name,
        "default_line": context.default_model_name,
        "lines": sorted({*trained_names, *waiting_names}),
        "lines_without_model": sorted(waiting_names.difference(trained_names)),
        "frame_lines": list_frame_model_names(context.registry),
        "ranks": RANKS,
        "deployments": [
            {
                "name": summary.activity.deployment,
                "line": summary.model_name,
                "has_images": summary.activity.image_count > 0,
                "is_camera": summary.is_camera,
            }
            for summary in summaries
        ],
    }


@router.get("/overview")
def get_overview(state: State) -> JsonObject:
    deployment_summaries = summarize_deployments(state.context)
    return {
        "now": SYSTEM_CLOCK.now(),
        "lag_messages": state.get_consumer_lag(),
        "alerts": [asdict(alert) for alert in list_open_alerts(state.context)],
        "deployments": [_serialize_deployment_summary(summary) for summary in deployment_summaries],
    }


@router.get("/rejects")
def get_open_reject_counts(state: State) -> list[JsonObject]:
    """This is not part of /overview, since the first request has to read every image's id."""
    return [
        {"deployment": deployment, "open": counts.total(), "reasons": counts.most_common(_MAX_REJECT_REASONS)}
        for deployment, counts in state.reject_counter.count_by_reason().items()
    ]


def _serialize_deployment_summary(summary: DeploymentSummary) -> JsonObject:
    activity = summary.activity
    fields: JsonObject = {
        "deployment": activity.deployment,
        "images": activity.image_count,
        "line": summary.model_name,
        "live": summary.is_live,
        "daily": summary.recent_daily_counts,
    }
    if not activity.image_count:
        return fields
    return fields | {
        "backlog": activity.backlog_count,
        "first_captured_at": activity.first_hour,
        "last_captured_at": activity.last_captured_at,
        "last_classified_at": activity.last_classified_at,
        "lag_s": activity.lag_s,
        "per_hour": activity.recent_images_per_hour,
        "recent_agreement": activity.recent_mean_agreement,
        "agreement": activity.mean_agreement,
        "by_camera": activity.has_camera_images,
        "model_version": activity.last_model_version,
    }
