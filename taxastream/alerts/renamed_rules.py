"""Makes the limits and watches that name a renamed or merged taxon apply to its current name."""

from dataclasses import replace

from taxastream.catalog.label_resolver import LabelResolver
from taxastream.catalog.taxa import load_workspace_resolver
from taxastream.core.workspace import Workspace
from taxastream.storage.repositories.taxon_changes import read_taxon_names
from taxastream_taxonomy.lineages import normalize_name


def apply_current_names_to_rules(workspace: Workspace) -> Workspace:
    """Return `workspace` with the current names in its alert settings. The settings file is not changed."""
    alert_settings = workspace.settings.alerts
    if not any(map(read_taxon_names(workspace).is_former_name, alert_settings.rule_taxa)):
        return workspace
    resolver = load_workspace_resolver(workspace)
    names = {taxon: _get_rule_name(resolver, taxon) for taxon in alert_settings.rule_taxa}
    limits = [limit.model_copy(update={"taxon": names[limit.taxon]}) for limit in alert_settings.limits]
    watched_taxa = dict.fromkeys(names[taxon] for taxon in alert_settings.watch)
    alert_settings = alert_settings.model_copy(update={"limits": tuple(limits), "watch": tuple(watched_taxa)})
    return replace(workspace, settings=workspace.settings.model_copy(update={"alerts": alert_settings}))


def _get_rule_name(resolver: LabelResolver, taxon: str) -> str:
    """Keep a name that is also above other classes, as a genus is, so that the rule still covers those."""
    current_name = resolver.names.get_current_name(taxon)
    for version, manifest in resolver.manifests.items():
        for label in manifest.labels:
            resolved = resolver.resolve_label(version, label)
            lineage_keys = {normalize_name(name) for name in resolved.lineage if name}
            is_other_organism = resolved.label != current_name and resolved.kind != "non-living"
            if is_other_organism and normalize_name(taxon) in lineage_keys:
                return taxon
    return current_name
