-- One row per line of the index file. `labels import` skips the rows whose `human_verified` is false.
--
-- requires: filed_images, copied_images, format_iso_time
CREATE TEMP VIEW index_rows AS
SELECT file_path AS path, label, is_validated AS human_verified,
       CASE WHEN is_validated THEN 'person' WHEN is_human_label THEN 'event' ELSE 'machine' END AS label_origin,
       if(is_validated, labelled_by, NULL) AS labelled_by,
       if(is_validated, format_iso_time(labelled_at, 'Z'), NULL) AS labelled_at,
       if(is_human_label, NULL, nullif(model_version, '')) AS model_version,
       if(is_human_label, NULL, round(confidence, 6)) AS confidence,
       public_id AS image_id, deployment, is_reduced
FROM filed_images JOIN copied_images USING (image_id)
ORDER BY path
