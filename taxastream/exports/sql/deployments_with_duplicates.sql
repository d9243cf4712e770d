-- One row per exported deployment that counts one picture under two image ids.
--
-- requires: scoped_sightings, equal_content_images
SELECT DISTINCT deployment
FROM scoped_sightings JOIN equal_content_images USING (image_id)
GROUP BY deployment, content_hash
HAVING count(DISTINCT image_id) > 1
ORDER BY deployment
