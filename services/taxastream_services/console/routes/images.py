"""Stored images and attention maps, in a format that every browser displays."""

import io
from http import HTTPStatus

from fastapi import APIRouter, HTTPException, Response
from PIL import Image
from pydantic import AwareDatetime

from taxastream.errors import BadImageError
from taxastream.media.decoding import decode_image
from taxastream.review.inspection import PendingAuditError, find_classified_region
from taxastream.review.overview import find_image_captured_at
from taxastream_services.console.state import ConsoleState, ImageIdText, State

router = APIRouter(prefix="/api/images")

_MAX_LOSSLESS_PIXELS = 300 * 300
_IMAGE_MAX_AGE_S = 86_400
_ATTENTION_MAP_MAX_AGE_S = 600


@router.get("/last")
def get_last_image(state: State, deployment: str, captured_at: AwareDatetime) -> Response:
    """The client passes the overview's `last_captured_at`, which spares a scan for the maximum."""
    return _build_stored_image_response(
        state, find_image_captured_at(state.workspace, deployment, captured_at)
    )


@router.get("/{image_id}")
def get_stored_image(state: State, image_id: ImageIdText) -> Response:
    return _build_stored_image_response(state, image_id)


@router.get("/{image_id}/attention")
def get_attention_map(state: State, image_id: ImageIdText) -> Response:
    try:
        region = find_classified_region(state.context, image_id)
    except PendingAuditError as error:
        raise HTTPException(HTTPStatus.FORBIDDEN, str(error)) from error
    if region is None:
        raise HTTPException(HTTPStatus.NOT_FOUND, f"The image {image_id} has no prediction")
    attention_map = state.inference.render_attention_map(_load_image_or_404(state, image_id), region)
    return _encode_image_response(attention_map, _ATTENTION_MAP_MAX_AGE_S)


def _load_image_or_404(state: ConsoleState, image_id: str | None) -> bytes:
    data = state.context.image_cache.load_image(image_id) if image_id else None
    if data is None:
        raise HTTPException(
            HTTPStatus.NOT_FOUND, "This image is not stored. It may have expired; look it up by its source"
        )
    return data


def _build_stored_image_response(state: ConsoleState, image_id: str | None) -> Response:
    try:
        decoded = decode_image(_load_image_or_404(state, image_id))
    except BadImageError as error:
        raise HTTPException(HTTPStatus.NOT_FOUND, f"The stored image cannot be shown: {error}") from error
    return _encode_image_response(decoded.image, _IMAGE_MAX_AGE_S)


def _encode_image_response(image: Image.Image, max_age_s: int) -> Response:
    # Only the pixels are copied, since a file's metadata may name the taxon.
    bare_image = Image.frombytes("RGB", image.size, image.tobytes())
    image_format = "png" if image.width * image.height <= _MAX_LOSSLESS_PIXELS else "jpeg"
    buffer = io.BytesIO()
    bare_image.save(buffer, image_format, quality=90, compress_level=1)
    headers = {"Cache-Control": f"private, max-age={max_age_s}"}
    return Response(buffer.getvalue(), headers=headers, media_type=f"image/{image_format}")
