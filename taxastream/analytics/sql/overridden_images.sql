-- One row per scanned image of `overridden_image_ids`, with the columns of `prediction_sums` and its local
-- time.
--
-- requires: prediction_sums, add_local_time
CREATE TEMP TABLE overridden_images AS
WITH image_sums AS (
    SELECT * RENAME (overridden_image_id AS image_id),
           NULL::TEXT[] AS top_labels, NULL::DOUBLE[] AS top_probabilities
    FROM prediction_sums WHERE overridden_image_id NOT NULL)
FROM add_local_time(image_sums)
