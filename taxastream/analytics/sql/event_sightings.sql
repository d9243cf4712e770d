-- One row per sighting that belongs to an independent event, with its `event_id`.
--
-- requires: event_assignments, label_taxa, sites
CREATE TEMP VIEW event_sightings AS
SELECT sighting_id, image_id, period, depth_min_m, depth_max_m, captured_at, local_time, is_human_label,
       confidence, deployment, site, location, weight, is_in_selection, model_version, label, species,
       taxon_id, is_event_start, first_image_id || '-' || species_hash AS event_id
FROM event_assignments
JOIN (SELECT rowid AS label_index, *, left(md5(species), 8) AS species_hash FROM label_taxa)
    USING (label_index)
JOIN (SELECT rowid AS site_index, deployment, site, location FROM sites) USING (site_index)
