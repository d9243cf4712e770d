-- `scientific_labels` with each label's `observation_type`.
--
-- requires: scientific_labels
CREATE TEMP VIEW observation_labels AS
SELECT *,
       CASE WHEN kind = 'human' THEN 'human'
            WHEN kind = 'organism' OR name NOT NULL THEN 'animal'
            WHEN kind = 'unidentified' THEN 'unknown'
            WHEN kind = 'unclassified' THEN 'unclassified'
            WHEN is_vehicle THEN 'vehicle'
            ELSE 'blank' END AS observation_type
FROM scientific_labels
