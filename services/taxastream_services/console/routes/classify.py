"""`POST /v1/classify`, the public route for one-off images. Its descriptions appear in /openapi.json."""

from http import HTTPStatus
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from taxastream.domain.records import MAX_IMAGE_BYTES
from taxastream.errors import BadImageError
from taxastream_services.console.state import ModelName, State

router = APIRouter()


class Prediction(BaseModel):
    model_version: str = Field(description="The model version that classified the image.")
    label: str = Field(description="The most probable label.")
    confidence: float = Field(
        description="Its probability, which is calibrated unless the model is a bare import."
    )
    taxon: str | None = Field(description="The roll-up taxon: the label, or an ancestor if it is uncertain.")
    taxon_rank: str | None = Field(description="The rank of that taxon.")
    agreement: float | None = Field(
        description="The similarity of the members' probabilities, from 0 to 1. Null for a single model."
    )
    vote_share: float | None = Field(description="The share of the members that voted for the label.")
    novelty: float | None = Field(
        description="The share of validation images with a lower out-of-distribution score, if known."
    )
    member_labels: list[str] = Field(description="The vote of each member that ran.")
    top_labels: list[str] = Field(description="The most probable labels, best first.")
    top_probabilities: list[float] = Field(description="Their probabilities.")


class ErrorResponse(BaseModel):
    error: str = Field(description="The cause of the failure, and its remedy.")


_ERROR_DESCRIPTIONS = {
    400: "There is no model of that name.",
    401: "TAXASTREAM_TOKEN is set, and the request lacks it.",
    413: f"The body is larger than {MAX_IMAGE_BYTES // 2**20} MiB.",
    422: "The body is not a readable image.",
}
_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {"model": ErrorResponse, "description": description}
    for status, description in _ERROR_DESCRIPTIONS.items()
}
_REQUEST_BODY_SCHEMA = {
    "required": True,
    "description": "The body is the image file itself: JPEG, PNG, TIFF or BMP.",
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
}


@router.post(
    "/v1/classify",
    # Generated clients name their method after it.
    operation_id="classify_v1_classify_post",
    summary="Classify one image",
    response_description="The ensemble's prediction.",
    responses=_ERROR_RESPONSES,
    openapi_extra={"requestBody": _REQUEST_BODY_SCHEMA},
)
async def classify_uploaded_image(
    state: State,
    request: Request,
    model_name: Annotated[
        ModelName | None, Query(alias="model", description="The model's name. By default, the console's.")
    ] = None,
) -> Prediction:
    """Runs the model's current version on an image, as the service would. Nothing is stored."""
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise HTTPException(
            HTTPStatus.UNPROCESSABLE_CONTENT,
            "Send the image itself as the body, as with `curl --data-binary @FILE`",
        )
    data = await request.body()
    try:
        row = await run_in_threadpool(
            state.inference.classify_image, data, model_name or state.context.default_model_name
        )
    except BadImageError as error:
        raise HTTPException(
            HTTPStatus.UNPROCESSABLE_CONTENT, f"The image cannot be classified: {error}"
        ) from error
    return Prediction.model_validate(row)
