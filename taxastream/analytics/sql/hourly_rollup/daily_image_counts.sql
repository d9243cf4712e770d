-- One row per deployment and UTC day with images, newest first. `epoch_day` counts from the Unix epoch.
--
-- requires: hourly_sums
SELECT deployment, hour // 24 AS epoch_day, sum(image_count) AS image_count
FROM hourly_sums
WHERE hour NOT NULL
GROUP BY ALL
ORDER BY epoch_day DESC
