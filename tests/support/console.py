"""An HTTP client of a console in this process, and data for the tests of reviewing."""

import http.client
import json
import shutil
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from urllib.parse import urlencode, urlsplit

import numpy as np

from infra.simulated_files import encode_image
from taxastream.core.workspace import Workspace
from taxastream.domain.records import PersonLabel
from taxastream.review.label_store import store_labels
from taxastream.sources.simulator import draw_organism
from taxastream_services.console.server import run_console
from tests.support.tables import append_rows, open_repositories, query_rows, store_predictions

START_TIME = datetime(2024, 5, 1)
CONSUMER_LAG = 7
REVIEWER = "tester"


@dataclass(frozen=True)
class HttpResponse:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error_message(self):
        return self.json["error"]


class ConsoleClient:
    """Keyword arguments of a request become its query parameters."""

    def __init__(self, startup_url, *, is_signed_in):
        self.url, _, self.token = startup_url.partition("/?token=")
        self._credentials = {"Authorization": f"Bearer {self.token}"} if self.token and is_signed_in else {}

    def get(self, path, /, headers=None, **query):
        return self._send_request("GET", f"{path}?{urlencode(query)}", None, headers or {})

    def post(self, path, body, /, headers=None, **query):
        """Send a dict `body` as JSON, and any other as it is."""
        headers = headers or {}
        if isinstance(body, dict):
            body = json.dumps(body)
            headers = {"Content-Type": "application/json", **headers}
        return self._send_request("POST", f"{path}?{urlencode(query)}", body, headers)

    def submit_labels(self, queue_name, labels_by_image, model_name="default"):
        body = {"line": model_name, "queue": queue_name, "by": REVIEWER, "labels": labels_by_image}
        return self.post("/api/labels", body)

    def run_search(self, search_name, **body):
        """Poll the search until it ends, and return its last response."""
        response = self.post(f"/api/searches/{search_name}", {"line": "default", **body})
        while "task" in response.json:
            response = self.get(f"/api/searches/{response.json['task']}")
        return response

    def fetch_all_cards(self, queue_name, **query):
        cards = []
        while True:
            page = self.get(f"/api/review/{queue_name}", line="default", **query).json
            cards += page["cards"]
            if not page.get("next"):
                return cards
            query["after"] = page["next"]

    def fetch_queue_image_ids(self, queue_name, **query):
        return [card["image_id"] for card in self.fetch_all_cards(queue_name, **query)]

    def _send_request(self, method, target, body, headers):
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=60)
        try:
            connection.request(method, target, body, self._credentials | headers)
            response = connection.getresponse()
            return HttpResponse(response.status, response.headers, response.read())
        finally:
            connection.close()


@contextmanager
def start_console_client(workspace_root, address="127.0.0.1:0", *, is_signed_in=True):
    """Serve the console of `workspace_root` from a thread, and yield a client of it."""
    with run_console(Workspace.open(workspace_root), address, "default", lambda: CONSUMER_LAG) as startup_url:
        yield ConsoleClient(startup_url, is_signed_in=is_signed_in)


def copy_empty_tables(workspace_root, build_cached_fixture):
    """Give `workspace_root` its core tables, which is faster than creating them, and return it."""

    def create_empty_tables(directory):
        open_repositories(directory)
        return directory / "tables"

    shutil.copytree(build_cached_fixture("empty tables", create_empty_tables), workspace_root / "tables")
    return workspace_root


def store_hourly_predictions(workspace_root, labels, deployment="lake", **shared_columns):
    """Store one image per label, an hour apart and with rising confidence. Return their ids."""
    images = [
        (START_TIME + timedelta(hours=index), label, {"confidence": 0.3 + index / 1000} | shared_columns)
        for index, label in enumerate(labels)
    ]
    return store_predictions(workspace_root, deployment, images)


UNCLASSIFIED_COLUMNS = {
    "route": "unclassified",
    **dict.fromkeys(("model_version", "label", "confidence", "agreement", "classified_at")),
}


def store_organism_images(workspace_root, labels, **shared_columns):
    """Call `store_hourly_predictions`, and store a simulated image of each label. Return the ids."""
    image_ids = store_hourly_predictions(workspace_root, labels, **shared_columns)
    rng = np.random.default_rng(0)
    rows = [
        {"image_id": image_id, "bytes": encode_image(draw_organism(label, rng))}
        for image_id, label in zip(image_ids, labels, strict=True)
    ]
    append_rows(workspace_root, "images", rows)
    return image_ids


def store_image_labels(workspace_root, image_id, *labels, author=None):
    person_labels = [PersonLabel(label, author) for label in labels]
    store_labels(Workspace.open(workspace_root), {image_id: person_labels}, "test")


def read_current_labels(workspace_root):
    """Return the sorted labels of each labelled image, by image id."""
    query = "SELECT image_id, list(label ORDER BY label) AS labels FROM current_labels GROUP BY image_id"
    return {row["image_id"]: row["labels"] for row in query_rows(workspace_root, query)}


def read_labels_with_authors(workspace_root):
    """Return the label and its author, by image id."""
    rows = query_rows(workspace_root, "FROM current_labels")
    return {row["image_id"]: (row["label"], row["labelled_by"]) for row in rows}
