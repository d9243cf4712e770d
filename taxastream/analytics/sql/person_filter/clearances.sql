-- One row per reviewer's clearance of an image, or of one piece of evidence about it.
--
-- requires: screenings
-- fragments: is_related_exposure
CREATE TEMP VIEW clearances AS
SELECT screening_id AS clearance_id, image_id
FROM screenings
WHERE result = 'cleared' AND origin = 'reviewer' AND {is_related_exposure}
