-- The first `max_count` ids after `after_id` of the images that count towards one taxon and depth layer in the
-- session's selection, without those pending in an audit. `total_count` is their number before the limit.
--
-- requires: sightings, label_taxa, reported_taxa, pending_audits, format_depth_layer
-- parameters: taxon_path, depth_layer, after_id, max_count
SELECT image_id, count(*) OVER () AS total_count
FROM (
    SELECT DISTINCT image_id
    FROM sightings JOIN label_taxa USING (model_version, label) JOIN reported_taxa USING (taxon_id)
    WHERE path = $taxon_path AND format_depth_layer(depth_min_m, depth_max_m) = $depth_layer
        AND image_id > $after_id AND image_id NOT IN (SELECT image_id FROM pending_audits)
)
ORDER BY image_id
LIMIT $max_count
