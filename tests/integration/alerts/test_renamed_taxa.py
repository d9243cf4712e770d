"""A rename or a merge neither raises nor clears an alert, and rules on the former name keep working."""

from taxastream.catalog.taxon_changes import merge_taxa, rename_taxon, undo_taxon_change
from taxastream.core.workspace import Workspace
from tests.support.alerts import check_on_may_day, read_alert_rows, store_daily_samples, write_alert_settings


def test_open_alerts_continue_through_a_rename_and_a_merge_and_clear_together(workspace):
    limits = '[{taxon = "daphnia", above = 15}, {taxon = "cyclops", above = 15}]'
    write_alert_settings(workspace, f"drift = false\nlimits = {limits}")
    counts_by_day = {day: {"daphnia": 4, "dirt": 20} for day in (1, 2, 3)}
    store_daily_samples(workspace, counts_by_day | {4: {"daphnia": 40, "cyclops": 16, "dirt": 20}})
    rename_taxon(Workspace.open(workspace), "daphnia", "water flea")
    assert sorted(check_on_may_day(workspace, 4)) == [
        ("bloom", "water flea", "raised"),
        ("limit", "cyclops", "raised"),
        ("limit", "water flea", "raised"),
    ]

    undo_taxon_change(Workspace.open(workspace))
    merge_taxa(Workspace.open(workspace), ["daphnia", "cyclops"], "grazers")
    assert check_on_may_day(workspace, 4, 14) == []
    assert [row["taxon"] for row in read_alert_rows(workspace, is_open_only=True)] == ["grazers"] * 3

    store_daily_samples(workspace, {day: {"daphnia": 1, "cyclops": 1} for day in (5, 6)})
    assert sorted(check_on_may_day(workspace, 6)) == [
        (kind, "grazers", "cleared") for kind in ("bloom", "limit", "limit")
    ]


def test_watch_on_a_lineage_name_that_a_merge_removes_is_reported_as_inactive(workspace, caplog):
    write_alert_settings(workspace, 'drift = false\nwatch = ["Cyclopidae", "Arthropoda"]')
    store_daily_samples(workspace, {1: {"dirt": 1}})

    merge_taxa(Workspace.open(workspace), ["daphnia", "cyclops"], "grazers")

    assert caplog.text.count("no longer cover") == 1
    assert check_on_may_day(workspace, 1) == [("inactive rule", "Cyclopidae", "raised")]
