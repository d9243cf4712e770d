-- One row of the import table per copied image. EcoTaxa's default formula takes `sample_tot_vol` in litres, so an
-- object stands for `acq_sub_part / sample_tot_vol` individuals per litre.
--
-- requires: objects, ecotaxa_samples, copied_images, shorten_text
-- parameters: unclassified_label
CREATE TEMP VIEW ecotaxa_rows AS
WITH sample_coverage AS (
    SELECT sample_number, bool_or(is_partial OR file_path IS NULL) AS is_subset
    FROM objects LEFT JOIN copied_images USING (image_id)
    GROUP BY sample_number)
SELECT file_path AS img_file_name,
       0 AS img_rank,
       object_id,
       strftime(collected_at, '%Y%m%d') AS object_date,
       if(is_time_utc, strftime(collected_at, '%H%M%S'), NULL) AS object_time,
       latitude AS object_lat,
       longitude AS object_lon,
       coalesce(object_depth_m, depth_min_m) AS object_depth_min,
       coalesce(object_depth_m, depth_max_m) AS object_depth_max,
       CASE WHEN is_validated THEN 'validated' WHEN label != $unclassified_label THEN 'predicted' END
           AS object_annotation_status,
       nullif(regexp_extract(label, '^ecotaxa:(\d+)$', 1), '') AS object_annotation_category_id,
       -- EcoTaxa requires a name, and ignores it where there is an id.
       nullif(label, $unclassified_label) AS object_annotation_category,
       if(is_validated, labelled_by, NULL) AS object_annotation_person_name,
       if(is_validated, strftime(labelled_at, '%Y%m%d'), NULL) AS object_annotation_date,
       if(is_validated, strftime(labelled_at, '%H%M%S'), NULL) AS object_annotation_time,
       round(pi() * diameter_px * diameter_px / 4, 3) AS object_area,
       round(model_confidence, 6) AS object_model_confidence,
       shorten_text(nullif(model_label, $unclassified_label)) AS object_model_label,
       nullif(model_version, '') AS object_model_version,
       public_id AS object_taxastream_id,
       shorten_text(sample_name) AS sample_id,
       shorten_text(public_name) AS sample_deployment,
       if(is_subset, NULL, litres) AS sample_tot_vol,
       'l' AS sample_tot_vol_unit,
       if(is_subset, 'true', NULL) AS sample_is_subset,
       shorten_text(sample_name || coalesce('_' || acquisition_name, '')) AS acq_id,
       instrument AS acq_instrument,
       weight AS acq_sub_part,
       acq_id AS process_id,
       pixel_um AS process_pixel
FROM objects
JOIN ecotaxa_samples USING (sample_number)
JOIN copied_images USING (image_id)
JOIN sample_coverage USING (sample_number)
ORDER BY sample_id, acq_id, image_id
