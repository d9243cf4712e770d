-- One row per model version and label, with its detection category. That is null for a label of an empty frame.
--
-- requires: scientific_labels
CREATE TEMP TABLE label_categories AS
SELECT model_version, label,
       CASE WHEN kind = 'human' THEN 'person'
            WHEN kind != 'non-living' THEN 'animal'
            WHEN is_vehicle THEN 'vehicle'
            WHEN NOT is_empty THEN 'animal' END AS category
FROM scientific_labels
