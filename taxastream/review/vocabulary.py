"""The labels that a reviewer can give to the images of one model, and the creation of new ones."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from taxastream.analytics.model_domain import UNIDENTIFIED_LABEL
from taxastream.analytics.sql_session import SqlSession
from taxastream.catalog.taxa import load_label_resolver, load_workspace_resolver, store_taxa
from taxastream.core.workspace import Workspace
from taxastream.domain.image_id import hash_deployment
from taxastream.domain.label_kinds import EMPTY_LABEL, HUMAN_LABEL, UNCLASSIFIED, VEHICLE_LABEL
from taxastream.errors import UserError
from taxastream.review.cards import list_current_names
from taxastream.review.context import ReviewContext
from taxastream.review.sessions import open_review_session
from taxastream.storage.repositories.deployments import read_declared_deployments
from taxastream.storage.repositories.taxon_changes import read_taxon_names
from taxastream.storage.schemas import Row
from taxastream_taxonomy.lineages import NO_LINEAGE, RANKS, Lineage, normalize_name

_FRAME_LABELS = (EMPTY_LABEL, HUMAN_LABEL, VEHICLE_LABEL)


@dataclass(frozen=True)
class LabelOption:
    label: str
    lineage: Lineage
    is_current_class: bool
    """Whether the current model version can predict the label."""
    image_count: int
    """The number of images to which people have given the label."""


def list_label_options(context: ReviewContext, model_name: str) -> list[LabelOption]:
    """List the current version's classes first, then other labels in use, added taxa and higher ranks."""
    scope = context.resolve_model_scope(model_name)
    manifests = context.registry.load_manifests(scope.versions)
    current_version = context.registry.get_current_version(model_name) or max(manifests, default=None)
    with open_review_session(context.workspace, ["taxa"]) as session:
        resolver = load_label_resolver(session.connection, manifests)
        human_labels = _read_human_labels(context.workspace, session, scope.deployments)

    # The current version comes last, so that it wins for the classes that several versions share.
    versions_by_class = {
        label: version
        for version in sorted(manifests, key=lambda version: version == current_version)
        for label in list_current_names(manifests[version].labels, resolver.names)
    }
    current_manifest = manifests.get(current_version or "")
    current_classes = list_current_names(current_manifest.labels if current_manifest else (), resolver.names)
    snapshot = context.rollup.load_snapshot()
    has_camera_images = any(snapshot.get_activity(name).has_camera_images for name in scope.deployments)
    # An audit is biased if the hard images are skipped, so `UNIDENTIFIED_LABEL` is always offered.
    candidate_labels = [*current_classes, *versions_by_class, UNIDENTIFIED_LABEL]
    if has_camera_images or (current_manifest and current_manifest.preprocessing.kind == "frame"):
        candidate_labels += _FRAME_LABELS
    candidate_labels += [*human_labels, *resolver.list_known_names()]
    image_counts: Counter[str] = Counter()
    for label, (hierarchy, image_count) in human_labels.items():
        image_counts[normalize_name(resolver.resolve_label(current_version, label, hierarchy).label)] += (
            image_count
        )

    options = []
    listed_keys = set()
    for label in dict.fromkeys(candidate_labels):
        class_version = versions_by_class.get(label)
        hierarchy, _ = human_labels.get(label, (None, 0))
        resolved = resolver.resolve_label(class_version or current_version, label, hierarchy)
        spelling = label if class_version else resolved.label
        key = normalize_name(spelling)
        # The genus Daphnia and the label daphnia are one option, but two classes always stay apart.
        if class_version or key not in listed_keys:
            listed_keys.add(key)
            options.append(
                LabelOption(spelling, resolved.lineage, label in current_classes, image_counts[key])
            )
    return options


def list_stored_spellings(context: ReviewContext, model_name: str, label: str) -> list[str]:
    """Return the names under which predictions and people's labels may have stored the taxon `label`."""
    scope = context.resolve_model_scope(model_name)
    manifests = context.registry.load_manifests(scope.versions)
    version = context.registry.get_current_version(model_name)
    with open_review_session(context.workspace, ["taxa"]) as session:
        resolver = load_label_resolver(session.connection, manifests)
        human_labels = _read_human_labels(context.workspace, session, scope.deployments)
    canonical_label = resolver.resolve_label(version, label).label
    spellings = [
        human_label
        for human_label, (hierarchy, _) in human_labels.items()
        if resolver.resolve_label(version, human_label, hierarchy).label == canonical_label
    ]
    return list(dict.fromkeys([*resolver.names.list_stored_names(label), *spellings]))


def create_taxon(
    context: ReviewContext,
    model_name: str,
    label: str,
    parent_label: str | None,
    rank: str | None,
    *,
    is_living: bool | None,
) -> None:
    """Store `label` in `taxa`, with the lineage of `parent_label` and its own name at `rank`.

    Args:
        is_living: None leaves the kind to be inferred from the name, as for `detritus`.
    """
    with context.write_lock:
        names = read_taxon_names(context.workspace)
        if names.is_former_name(label):
            raise UserError(
                f"{label!r} is a former name of {names.get_current_name(label)!r}. "
                "Use that, or run `taxastream taxa undo` to restore the former name."
            )
        if normalize_name(label) == UNCLASSIFIED:
            raise UserError(
                f"{label!r} is reserved for images that no model has classified. "
                f"For an image that you cannot identify, use {UNIDENTIFIED_LABEL!r}."
            )
        options = list_label_options(context, model_name)
        lineages = {normalize_name(option.label): option.lineage for option in options}
        if normalize_name(label) in lineages:
            raise UserError(f"The taxon {label!r} already exists. Search for it.")
        lineage = NO_LINEAGE
        if parent_label:
            lineage = lineages.get(normalize_name(parent_label), NO_LINEAGE)
            if not any(lineage):
                raise UserError(
                    f"{parent_label!r} has no known lineage. Choose a parent from the list, or none."
                )
        if rank:
            lineage = _extend_lineage(lineage, rank, label)

        row: Row = {"label_key": normalize_name(label), "label": label}
        # All models share the table, and what another model knows of this name must not change.
        if not load_workspace_resolver(context.workspace).is_known_label(label):
            row.update(zip(RANKS, lineage, strict=True))
            row["living"] = is_living
        store_taxa(context.workspace, [row])


def _extend_lineage(parent_lineage: Lineage, rank: str, name: str) -> Lineage:
    """Return `parent_lineage` with `name` at `rank`, which must be below every rank that it has."""
    parent_depth = max((index + 1 for index, ancestor in enumerate(parent_lineage) if ancestor), default=0)
    lower_ranks = RANKS[parent_depth:]
    if rank not in lower_ranks:
        raise UserError(
            f"The rank {rank!r} is not below its parent's. Choose {', '.join([*lower_ranks, 'none'])}."
        )
    lineage = list(parent_lineage)
    lineage[RANKS.index(rank)] = name
    return tuple(lineage)


def _read_human_labels(
    workspace: Workspace, session: SqlSession, deployment_names: Collection[str]
) -> dict[str, tuple[str | None, int]]:
    """Return the imported hierarchy and the image count of each label given in `deployment_names`."""
    deployments = read_declared_deployments(workspace)
    # An image keeps its id when its deployment is renamed.
    all_names = [alias for name in deployment_names for alias in (name, *deployments[name].former_names)]
    hashes = [hash_deployment(name) for name in all_names]
    rows = session.query_rows("human_label_counts", deployment_hashes=hashes)
    return {label: (hierarchy, image_count) for label, hierarchy, image_count in rows}
