"""Assembles the console's FastAPI application: its routes, its sign-in and its error responses."""

import mimetypes
from http import HTTPStatus
from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from taxastream.errors import UserError
from taxastream_services.console.routes import (
    abundance,
    classify,
    images,
    labels,
    models,
    overview,
    queues,
    searches,
)
from taxastream_services.console.security import AccessPolicy, SecurityMiddleware, build_error_response
from taxastream_services.console.state import ConsoleState, JsonObject

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_MAX_REPORTED_VALIDATION_ERRORS = 5

# Some systems map .js to text/plain, which a browser refuses for a module.
mimetypes.add_type("text/javascript", ".js")


def build_app(state: ConsoleState, policy: AccessPolicy) -> FastAPI:
    # FastAPI's own documentation pages load their scripts from the network.
    app = FastAPI(title="taxastream", version=version("taxastream"), docs_url=None, redoc_url=None)
    app.state.console = state
    app.add_middleware(SecurityMiddleware, policy=policy)
    app.include_router(classify.router)
    for internal_routes in (overview, abundance, queues, searches, labels, images, models):
        app.include_router(internal_routes.router, include_in_schema=False)
    app.mount("/static", StaticFiles(directory=_STATIC_DIRECTORY))
    _add_page_routes(app, policy)
    _add_error_handlers(app)
    return app


def _add_page_routes(app: FastAPI, policy: AccessPolicy) -> None:
    @app.get("/", include_in_schema=False)
    def get_front_page(token: str | None = None) -> Response:
        if token is None:
            return FileResponse(_STATIC_DIRECTORY / "index.html")
        # The redirect removes the token from the address bar, so a copied address does not hold it.
        response = RedirectResponse("/", HTTPStatus.SEE_OTHER, {"Cache-Control": "no-store"})
        if policy.is_valid_token(token):
            policy.set_session_cookie(response)
        return response

    @app.get("/docs", include_in_schema=False)
    def redirect_to_api_page() -> Response:
        return RedirectResponse("/#/api")

    @app.post("/api/session", include_in_schema=False)
    def issue_session_cookie(response: Response) -> JsonObject:
        # The middleware has checked the bearer token. Images and downloads cannot carry that header.
        policy.set_session_cookie(response)
        return {}


def _add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(UserError)
    def render_user_error(_: Request, error: UserError) -> Response:
        return build_error_response(HTTPStatus.BAD_REQUEST, str(error))

    @app.exception_handler(HTTPException)
    def render_http_error(_: Request, error: HTTPException) -> Response:
        return build_error_response(error.status_code, error.detail.rstrip(".") + ".")

    @app.exception_handler(RequestValidationError)
    def render_validation_error(_: Request, error: RequestValidationError) -> Response:
        descriptions = []
        for field_error in error.errors()[:_MAX_REPORTED_VALIDATION_ERRORS]:
            # The first item of `loc` is the part of the request, such as "query" or "body".
            field_name = ".".join(map(str, field_error["loc"][1:])) or "the body"
            descriptions.append(f"{field_name}: {field_error['msg'].removeprefix('Value error, ')}")
        message = f"The request is not valid. {'; '.join(descriptions)}."
        return build_error_response(HTTPStatus.UNPROCESSABLE_CONTENT, message)
