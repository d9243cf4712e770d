-- One row per deployment that has an image. "Recent" is its last 24 hours of capture time, so that an archive
-- has a rate too. A deployment that is younger than that has its rate divided by fewer hours.
--
-- requires: hourly_sums
SELECT deployment,
       sum(image_count)::BIGINT AS image_count,
       to_timestamp(min(hour) * 3600) AS first_hour,
       max(last_captured_at) AS last_captured_at,
       max(last_classified_at) AS last_classified_at,
       epoch(arg_max(last_classified_at, last_captured_at)) - epoch(max(last_captured_at)) AS lag_s,
       sum(image_count) FILTER (is_recent) / (max(hour) - greatest(min(hour), max(hour) - 23) + 1)
           AS recent_images_per_hour,
       sum(agreement_sum) FILTER (is_recent) / nullif(sum(agreement_count) FILTER (is_recent), 0)
           AS recent_mean_agreement,
       sum(agreement_sum) / nullif(sum(agreement_count), 0) AS mean_agreement,
       bool_or(has_camera_images) AS has_camera_images,
       arg_max(model_version, last_classified_at) AS last_model_version,
       coalesce(sum(image_count) FILTER (model_version IS NULL), 0)::BIGINT AS backlog_count
FROM (SELECT *, hour > max(hour) OVER (PARTITION BY deployment) - 24 AS is_recent FROM hourly_sums)
GROUP BY deployment
