-- One row per input of a relation of rejects, unless the relation of predictions shows that it has been
-- classified since. A repaired file has another image id than its damaged copy, so its source matches too.
CREATE TEMP MACRO find_open_rejects(reject_relation_name, prediction_relation_name) AS TABLE
WITH rejected_inputs AS MATERIALIZED (
    SELECT DISTINCT ON (deployment, sample_id, image_id, parse_filename(source))
           deployment, sample_id, image_id, source, reason
    FROM query_table(reject_relation_name)),
retried_inputs AS MATERIALIZED (
    SELECT image_id, deployment, source FROM query_table(prediction_relation_name)
    WHERE image_id IN (SELECT image_id FROM rejected_inputs)
        OR source IN (SELECT source FROM rejected_inputs))
FROM rejected_inputs
ANTI JOIN retried_inputs same_image USING (image_id)
ANTI JOIN retried_inputs same_source USING (deployment, source)
