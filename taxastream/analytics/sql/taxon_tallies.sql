-- One row per cell and taxon with images or events. `weighted_total` is in the selected measure.
--
-- requires: tallies, label_taxa, event_tallies, add_cell_id
CREATE TEMP TABLE taxon_tallies AS
FROM (SELECT cell_id, taxon_id, sum(image_count)::BIGINT AS image_count,
             round(sum(image_count * weight * measure_factor), 6) AS weighted_total,
             bool_and(measure_factor NOT NULL) AS has_all_factors,
             (sum(image_count) FILTER (is_validated))::BIGINT AS validated_count,
             sum(agreement_sum) AS agreement_sum, nullif(sum(agreement_count), 0) AS agreement_count
      FROM add_cell_id(tallies) JOIN label_taxa USING (model_version, label)
      GROUP BY ALL)
FULL JOIN event_tallies USING (cell_id, taxon_id)
