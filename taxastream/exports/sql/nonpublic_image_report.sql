-- One row per image of a selected deployment that is not public.
--
-- requires: person_statuses, predictions, sites, exported_base_ids
-- parameters: is_limited_to_export
SELECT image_id, deployment, captured_at, status, source
FROM person_statuses JOIN predictions USING (image_id)
WHERE deployment IN (SELECT deployment FROM sites WHERE is_selected)
    AND (NOT $is_limited_to_export OR get_base_id(image_id) IN (FROM exported_base_ids))
ORDER BY deployment, captured_at, image_id
