-- One row per scoped image, with the first `PersonStatus` that applies.
--
-- requires: scoped_images, exposure_findings, clearances, checked_images, select_nearby_frames
CREATE TEMP VIEW image_statuses AS
WITH frames AS NOT MATERIALIZED (FROM scoped_images WHERE needs_check),
person_frames AS (
    FROM frames SEMI JOIN (FROM exposure_findings WHERE has_person OR has_possible_person) USING (exposure_id))
SELECT image_id, coalesce(is_restricted, false) AS is_restricted,
       CASE WHEN has_person THEN 'person'
            WHEN has_possible_person THEN 'possible_person'
            WHEN exposure_findings.is_restricted THEN 'restricted'
            WHEN has_vehicle THEN 'vehicle'
            WHEN NOT needs_check OR image_id IN (SELECT image_id FROM clearances) THEN 'public'
            WHEN image_id IN (SELECT image_id FROM select_nearby_frames(frames, person_frames))
                THEN 'near_person'
            WHEN image_id IN (FROM checked_images) THEN 'public'
            ELSE 'unscreened' END AS status
FROM scoped_images LEFT JOIN exposure_findings USING (exposure_id)
