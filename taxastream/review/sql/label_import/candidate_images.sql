-- One row per stored image whose id or file name occurs in the imported records, with copies last.
-- An image has a further row for each duplicate that arrived under another matching file name.
--
-- requires: record_names, predictions, image_aliases
WITH normalized_names AS (SELECT lower(nfc_normalize(name)) AS name FROM record_names)
SELECT image_id, source, deployment, sample_id, captured_at, clock_time
FROM (
    FROM predictions
    WHERE lower(image_id) IN (FROM normalized_names)
        OR lower(get_base_id(image_id)) IN (FROM normalized_names)
        OR lower(nfc_normalize(parse_filename(source))) IN (FROM normalized_names)
    UNION ALL
    -- A duplicate's id starts with the reading of its own clock.
    SELECT predictions.* REPLACE (
        image_aliases.source AS source,
        try_strptime(get_clock_prefix(alias_id), '%Y%m%dT%H%M%S')::TIMESTAMPTZ AS clock_time
    )
    FROM image_aliases JOIN predictions USING (image_id)
    WHERE lower(nfc_normalize(parse_filename(image_aliases.source))) IN (FROM normalized_names)
)
ORDER BY is_copy IS TRUE, image_id
