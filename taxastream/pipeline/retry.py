"""Sends the stored bytes of open rejects through the pipeline again."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import batched

from taxastream.core.workspace import Workspace
from taxastream.domain.records import UNKNOWN_DEPLOYMENT, Record, UnreadMessage
from taxastream.pipeline.isolation import open_isolated_classifier
from taxastream.pipeline.metrics import PipelineMetrics
from taxastream.pipeline.model_lookup import check_model_name
from taxastream.pipeline.runner import run_pipeline
from taxastream.sources.base import split_into_batches
from taxastream.sources.message import decode_message, parse_header
from taxastream.storage.query import open_connection
from taxastream.storage.writer import BatchWriter

_MAX_REMOVALS_PER_COMMIT = 20_000
# A message that could not be read has no known deployment, and may be a sample with no bytes.
_RETRYABLE_REJECTS_QUERY = """
    SELECT reject_id, deployment, source, meta, bytes FROM open_rejects
    WHERE deployment = $unknown_deployment
        OR (octet_length(bytes) > 0 AND deployment = coalesce($deployment, deployment))"""


def retry_rejects(
    workspace: Workspace, default_model_name: str, deployment: str | None = None
) -> PipelineMetrics:
    """Classify the open rejects of `deployment`, or of all deployments, again.

    An input that fails again keeps its row. A file whose bytes were not stored has to be sent again.
    """
    check_model_name(workspace, default_model_name)
    metrics = PipelineMetrics()
    writer = BatchWriter(workspace.tables)
    reader = _OpenRejectReader(workspace, deployment)
    batches = split_into_batches(reader.read_records(), workspace.settings.serving.batch_images)
    # The rejects may include images that killed the service's replicas.
    with open_isolated_classifier(workspace, default_model_name) as classify:
        run_pipeline(
            batches,
            classify,
            writer,
            metrics,
            default_model_name=default_model_name,
            max_in_flight=1,
            should_follow_renames=False,
        )
    # These messages are now stored under their real ids, which cannot close their rejects.
    for reject_ids in batched(reader.decoded_message_reject_ids, _MAX_REMOVALS_PER_COMMIT, strict=False):
        writer.repositories.rejects.remove_keys(reject_ids)
    return metrics


class _OpenRejectReader:
    def __init__(self, workspace: Workspace, deployment: str | None) -> None:
        self._workspace = workspace
        self._deployment = deployment
        self.decoded_message_reject_ids: list[str] = []
        """The rejects read so far whose message this release can decode, though an earlier one could not."""

    def read_records(self) -> Iterator[Record]:
        parameters = {"unknown_deployment": UNKNOWN_DEPLOYMENT, "deployment": self._deployment}
        with open_connection(self._workspace, ["open_rejects"]) as connection:
            connection.execute(_RETRYABLE_REJECTS_QUERY, parameters)
            while row := connection.fetchone():
                reject_id, deployment, source, header, data = row
                if deployment != UNKNOWN_DEPLOYMENT:
                    # A rename changes the column, but not the header.
                    yield replace(parse_header(header, data, source), deployment=deployment)
                    continue
                original_header = json.loads(header).get("header", "").encode()
                record = decode_message(original_header, data, source)
                if not isinstance(record, UnreadMessage) and self._deployment in (None, record.deployment):
                    self.decoded_message_reject_ids.append(reject_id)
                    yield record
