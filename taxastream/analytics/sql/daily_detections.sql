-- One row per site and day with effort or with a detection of the given taxa. The selection must be by `day`.
--
-- requires: taxon_counts, event_sightings, cells
-- parameters: taxon_ids, first_day, occasion_days
WITH sampled_occasions AS (
    SELECT site, floor((period::DATE - $first_day) / $occasion_days) AS occasion
    FROM cells WHERE effort NOT NULL),
evidence AS (
    SELECT site, period, any_value(effort) AS effort, bool_and(count NOT NULL) AS can_show_absence,
           bool_or(count > 0 AND NOT is_camera) AS is_detected
    FROM taxon_counts
    WHERE list_contains($taxon_ids, taxon_id) AND effort NOT NULL
    GROUP BY site, period, cell_id
    UNION ALL BY NAME
    SELECT site, period, true AS is_detected
    FROM event_sightings
    WHERE list_contains($taxon_ids, taxon_id) AND is_in_selection
        -- A camera without effort still disproves the 0 of another camera at its location.
        AND (weight NOT NULL
             OR (site, floor((period::DATE - $first_day) / $occasion_days))
                 IN (SELECT (site, occasion) FROM sampled_occasions)))
SELECT site, period::DATE AS day, sum(effort) AS effort, bool_and(can_show_absence) AS can_show_absence,
       bool_or(is_detected) AS is_detected
FROM evidence
WHERE period NOT NULL
GROUP BY ALL
