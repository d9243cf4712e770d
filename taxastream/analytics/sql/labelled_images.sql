-- One row per counted and selected image with human labels, with its stratum and its true taxa.
--
-- requires: overridden_sightings, label_taxa, add_site_columns, add_cell_id
CREATE TEMP VIEW labelled_images AS
WITH human_sightings AS (
    FROM add_site_columns(overridden_sightings) WHERE is_counted AND is_in_selection AND is_human_label)
SELECT cell_id, image_id, deployment, weight, confidence_band, model_confidence, arrived_at,
       coalesce(haul_time, local_time) AS sampled_at,
       model_version || '/' || model_label AS prediction_key,
       list_sort(list({'taxon_id': taxon_id, 'measure_factor': measure_factor})) AS true_taxa
FROM add_cell_id(human_sightings) JOIN label_taxa USING (model_version, label)
GROUP BY ALL
