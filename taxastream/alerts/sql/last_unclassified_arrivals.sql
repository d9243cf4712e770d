-- One row per deployment with an unclassified image, in a session of images that are dated by arrival.
--
-- requires: usable_sightings
-- parameters: unclassified_label
SELECT deployment, max(arrival_time) AS last_arrival_time
FROM usable_sightings
WHERE label = $unclassified_label
GROUP BY ALL
