-- One row per cell and taxon with events. `event_count` is those that start there, and `rate_event_count`
-- those that the site recorded with known effort, whichever camera of its location started them.
--
-- requires: event_markers, label_taxa, sites, format_period, add_cell_id
-- build if: has_camera_sites
-- empty columns: cell_id BIGINT, taxon_id INT, event_count BIGINT, rate_event_count BIGINT
CREATE TEMP TABLE event_tallies AS
WITH period_tallies AS (
    SELECT site, depth_m AS depth_min_m, depth_m AS depth_max_m,
           coalesce(sample_period, format_period(local_time)) AS period, taxon_id,
           count(*) FILTER (is_event_start) AS event_count, count(*) FILTER (adds_to_rate) AS rate_event_count
    FROM event_markers
    JOIN (SELECT rowid AS label_index, taxon_id FROM label_taxa) USING (label_index)
    JOIN (SELECT rowid AS site_index, site, depth_m FROM sites) USING (site_index)
    GROUP BY ALL)
SELECT cell_id, taxon_id, event_count, rate_event_count FROM add_cell_id(period_tallies)
