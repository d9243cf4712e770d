"""Model versions with their scores, reports and retraining decisions, and the choice of the current one."""

from http import HTTPStatus

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel, Field

from taxastream.core.logging import logger
from taxastream.models.layout import ModelVersion
from taxastream.review.overview import ModelSummary, list_report_paths, summarize_models
from taxastream.storage.repositories.retraining import read_recent_decisions
from taxastream_services.console.state import JsonObject, ModelName, State

router = APIRouter()

_MAX_DECISIONS = 200
# A report quotes labels and file names. It gets an origin of its own, and can run and fetch nothing.
_REPORT_SECURITY_POLICY = (
    "sandbox; default-src 'none'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'none'"
)


class PromotionRequest(BaseModel):
    version: str


class RollbackRequest(BaseModel):
    model_name: ModelName = Field(alias="line")


@router.get("/api/models")
def get_models_and_decisions(state: State) -> JsonObject:
    return {
        "decisions": read_recent_decisions(state.workspace, _MAX_DECISIONS),
        "versions": [_serialize_model_summary(summary) for summary in summarize_models(state.context)],
    }


@router.post("/api/models/promote")
def promote_model(state: State, request: PromotionRequest) -> JsonObject:
    registry = state.context.registry
    with state.context.write_lock:
        model = registry.find_model(request.version)
        registry.promote_model(model)
    state.start_backlog_task(model.model_name)
    return _log_and_serialize_current_model(model)


@router.post("/api/models/rollback")
def roll_back_model(state: State, request: RollbackRequest) -> JsonObject:
    with state.context.write_lock:
        model = state.context.registry.roll_back_model(request.model_name)
    return _log_and_serialize_current_model(model)


@router.get("/reports/{file_name}")
def get_evaluation_report(state: State, file_name: str) -> Response:
    # A lookup among the listed files, so that `file_name` is never joined to a path.
    path = list_report_paths(state.workspace).get(file_name)
    if path is None:
        raise HTTPException(
            HTTPStatus.NOT_FOUND, "There is no such report. `taxastream evaluate DATA` writes one"
        )
    return FileResponse(
        path, headers={"Content-Security-Policy": _REPORT_SECURITY_POLICY}, media_type="text/html"
    )


def _serialize_model_summary(summary: ModelSummary) -> JsonObject:
    manifest = summary.model.manifest
    return {
        "line": summary.model.model_name,
        "version": summary.model.version,
        "current": summary.is_current,
        "created_at": manifest.created_at,
        "labels": summary.labels,
        "scores": manifest.scores,
        "members": [member.name for member in manifest.members],
        "reports": summary.report_names,
    }


def _log_and_serialize_current_model(model: ModelVersion) -> JsonObject:
    logger.info(f"The model {model.model_name} now uses version {model.version}.")
    return {"line": model.model_name, "version": model.version}
