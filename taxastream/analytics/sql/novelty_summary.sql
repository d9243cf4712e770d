-- One row that says how evenly the novel images of one deployment and model version are spread.
-- Each label and each day has the same weight, whatever its number of images.
--
-- requires: unrestricted_predictions
-- parameters: deployment, model_version, novelty_threshold, unknown_threshold, camera_instrument
-- parameters: plankton_camera_instruments, min_familiar_day_image_count, max_familiar_day_share
WITH label_days AS MATERIALIZED (
    SELECT label, epoch_us(captured_at) // 86400000000 AS day, count(*) AS image_count,
           count(*) FILTER (novelty > $novelty_threshold) AS novel_count,
           count(*) FILTER (novelty > $unknown_threshold) AS unknown_count,
           bool_or(instrument = $camera_instrument) AS has_camera_images,
           bool_or(instrument IS DISTINCT FROM $camera_instrument
                   AND (instrument IN $plankton_camera_instruments OR sample_id NOT NULL))
               AS has_plankton_images
    FROM unrestricted_predictions
    WHERE deployment = $deployment AND model_version = $model_version AND novelty NOT NULL
    GROUP BY ALL),
by_label AS (
    SELECT sum(novel_count) / sum(image_count) AS novel_share, sum(novel_count) AS novel_image_count
    FROM label_days GROUP BY label),
by_day AS (
    SELECT sum(novel_count) / sum(image_count) AS novel_share, sum(image_count) AS day_image_count
    FROM label_days GROUP BY day)
SELECT (SELECT count(*) FROM by_label) AS label_count,
       (SELECT count(*) FROM by_label WHERE novel_share > 0.5) AS novel_label_count,
       (SELECT avg(novel_share) FROM by_day) AS mean_daily_novel_share,
       sum(unknown_count) / sum(image_count) AS unknown_share,
       (SELECT max(novel_image_count) > sum(novel_image_count) / 2 FROM by_label) AS has_dominant_label,
       EXISTS (FROM by_day
               WHERE day_image_count >= $min_familiar_day_image_count
                   AND novel_share <= $max_familiar_day_share) AS has_familiar_day,
       bool_or(has_camera_images) IS TRUE AS has_camera_images,
       bool_or(has_plankton_images) IS TRUE AS has_plankton_images
FROM label_days
