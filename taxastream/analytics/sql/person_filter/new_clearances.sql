-- One row of `screenings` per requested image, and one per piece of evidence about it.
--
-- requires: requested_ids, person_evidence, requested_images
-- parameters: reviewer
SELECT screening_id, image_id, 'cleared' AS result, 'reviewer' AS origin, $reviewer AS screened_by
FROM (SELECT image_id || '-cleared' AS screening_id, image_id FROM requested_ids
      UNION SELECT clearance_id, image_id FROM person_evidence JOIN requested_images USING (exposure_id))
