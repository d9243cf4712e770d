"""A reviewer's writes: labels and their undo, new taxa, and clearances of withheld frames."""

import unicodedata
from typing import Annotated

from fastapi import APIRouter
from pydantic import AfterValidator, BaseModel, Field

from taxastream.analytics.person_filter import PersonStatus
from taxastream.review.inspection import clear_person_evidence, list_withheld_statuses
from taxastream.review.submissions import LabelSubmission, QueueName, SubmissionResult
from taxastream.review.vocabulary import create_taxon, list_label_options
from taxastream.storage.repositories.taxon_changes import read_taxon_names
from taxastream_services.console.routes.queues import serialize_judgement
from taxastream_services.console.state import (
    ConsoleState,
    ImageIdText,
    JsonObject,
    ModelName,
    ModelNameQuery,
    State,
)

router = APIRouter(prefix="/api")

_MAX_NAME_LENGTH = 200
_MAX_LABELS_PER_IMAGE = 20
_MAX_IMAGES_PER_REQUEST = 100_000


def _parse_printable_name(text: str) -> str:
    name = unicodedata.normalize("NFC", " ".join(text.split()))
    if not (name.strip("_- ") and len(name) <= _MAX_NAME_LENGTH and name.isprintable()):
        raise ValueError(f"write 1 to {_MAX_NAME_LENGTH} printable characters")
    return name


_PrintableName = Annotated[str, AfterValidator(_parse_printable_name)]
_ImageLabels = Annotated[list[str], Field(min_length=1, max_length=_MAX_LABELS_PER_IMAGE)]


class LabelRequest(BaseModel):
    """The fields are those of `LabelSubmission`."""

    model_name: ModelName = Field(alias="line")
    queue_name: QueueName = Field(alias="queue")
    author: _PrintableName = Field(alias="by")
    labels_by_image: dict[ImageIdText, _ImageLabels] = Field(
        alias="labels", min_length=1, max_length=_MAX_IMAGES_PER_REQUEST
    )
    expected_versions: dict[ImageIdText, str] = Field({}, alias="versions")
    seen_frame_ids: set[ImageIdText] = Field(set(), alias="shown_frames")


class NewTaxonRequest(BaseModel):
    model_name: ModelName = Field(alias="line")
    label: _PrintableName
    parent: str | None = None
    rank: str | None = None
    is_living: bool | None = Field(None, alias="living")


class PersonStatusRequest(BaseModel):
    image_ids: list[ImageIdText] = Field(max_length=_MAX_IMAGES_PER_REQUEST)


class ClearanceRequest(BaseModel):
    image_id: ImageIdText
    reviewer: _PrintableName = Field(alias="by")


@router.get("/taxa")
def get_label_options(state: State, model_name: ModelNameQuery) -> list[JsonObject]:
    return [
        {
            "label": option.label,
            "lineage": option.lineage,
            "learned": option.is_current_class,
            "images": option.image_count,
        }
        for option in list_label_options(state.context, model_name)
    ]


@router.post("/taxa")
def add_taxon(state: State, request: NewTaxonRequest) -> JsonObject:
    create_taxon(
        state.context,
        request.model_name,
        request.label,
        request.parent,
        request.rank,
        is_living=request.is_living,
    )
    return {"label": request.label}


@router.post("/labels")
def submit_labels(state: State, request: LabelRequest) -> JsonObject:
    result = state.labelling.submit_labels(LabelSubmission(**dict(request)))
    stored_count = len(result.change.changed_ids)
    return {"stored": stored_count, "change": result.change_id, **_serialize_submission_result(state, result)}


@router.post("/labels/{change_id}/undo")
def undo_label_change(state: State, change_id: str) -> JsonObject:
    result = state.labelling.undo_submission(change_id)
    counts = {"restored": len(result.change.changed_ids), "kept": len(result.change.conflicts)}
    return {**counts, **_serialize_submission_result(state, result)}


@router.post("/people/statuses")
def get_withheld_statuses(state: State, request: PersonStatusRequest) -> dict[str, PersonStatus]:
    return list_withheld_statuses(state.context, request.image_ids)


@router.post("/people/clearances")
def clear_withheld_frame(state: State, request: ClearanceRequest) -> JsonObject:
    return {"cleared": clear_person_evidence(state.context, request.image_id, request.reviewer)}


def _serialize_submission_result(state: ConsoleState, result: SubmissionResult) -> JsonObject:
    names = read_taxon_names(state.workspace)
    judgements = {}
    for image_id, judgement in result.change.current_judgements.items():
        judgements[image_id] = serialize_judgement(judgement, names)
        if result.is_judgement_hidden(image_id):
            judgements[image_id] |= {"labels": [], "labelled_by": None}
    return {
        "judgements": judgements,
        "conflicts": sorted(result.change.conflicts),
        "superseded": sorted(result.change.superseded),
    }
