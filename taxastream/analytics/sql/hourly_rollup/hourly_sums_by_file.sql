-- One row per data file, deployment, model version and hour of capture. `hour` counts from the Unix epoch,
-- and is null for images with no capture time.
--
-- parameters: camera_instrument
-- fragments: prediction_scan
SELECT deployment, model_version, epoch_us(captured_at) // 3600000000 AS hour,
       count(*) AS image_count,
       sum(agreement) AS agreement_sum,
       count(agreement) AS agreement_count,
       max(captured_at) AS last_captured_at,
       max(classified_at) AS last_classified_at,
       bool_or(instrument = $camera_instrument) AS has_camera_images,
       file_index
FROM {prediction_scan}
GROUP BY ALL
