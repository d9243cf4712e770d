-- One row per cell, predicted label and confidence band, with its groups of equal validated images. A group
-- with a `probability` consists of audit answers. A cell with unclassified images has no strata.
--
-- requires: tallies, label_taxa, cell_draws, validated_images, add_cell_id
-- parameters: should_include_unaudited, unclassified_label
WITH strata AS MATERIALIZED (
    SELECT cell_id, tally.model_version || '/' || model_label AS prediction_key, confidence_band,
           taxon_id, measure_factor,
           sum(prediction_count)::BIGINT AS image_count,
           (sum(prediction_count) FILTER (weight NOT NULL))::BIGINT AS weighted_image_count,
           round(sum(prediction_count * weight), 6) AS total_weight,
           min(min_confidence) FILTER (NOT is_human_label) AS min_unlabelled_confidence
    FROM add_cell_id(tallies) tally
    JOIN label_taxa ON label_taxa.model_version = tally.model_version AND label_taxa.label = model_label
    WHERE prediction_count > 0 AND ($should_include_unaudited OR cell_id IN (SELECT cell_id FROM cell_draws))
        AND cell_id NOT IN (SELECT cell_id FROM add_cell_id(tallies) WHERE label = $unclassified_label)
    GROUP BY ALL),
census_checks AS (
    -- People label the least confident images first. Up to where they have labelled all of a stratum, the
    -- truth is known, and the many errors there say nothing about the images that remain.
    SELECT cell_id, prediction_key, confidence_band, true_taxa, weight, exposure, pooled_probability,
           coalesce(model_confidence < min_unlabelled_confidence, false) AS is_below_unlabelled,
           is_below_unlabelled
               AND bool_or(is_below_unlabelled AND pooled_probability IS NULL)
                   OVER (PARTITION BY cell_id, prediction_key, confidence_band) AS is_census
    FROM validated_images JOIN strata USING (cell_id, prediction_key, confidence_band)),
image_groups AS (
    SELECT cell_id, prediction_key, confidence_band, true_taxa, weight,
           if(is_census, 0, exposure) AS exposure,
           CASE WHEN pooled_probability NOT NULL AND NOT is_census THEN least(pooled_probability, 1) END
               AS probability,
           count(*) AS image_count
    FROM census_checks
    GROUP BY ALL)
SELECT cell_id, confidence_band, taxon_id, measure_factor, image_count, weighted_image_count, total_weight,
       validated_groups
FROM strata
LEFT JOIN (SELECT cell_id, prediction_key, confidence_band,
                  list_sort(list(struct_pack(true_taxa, weight, exposure, probability, image_count)))
                      AS validated_groups
           FROM image_groups GROUP BY ALL) USING (cell_id, prediction_key, confidence_band)
ORDER BY cell_id, prediction_key, confidence_band
