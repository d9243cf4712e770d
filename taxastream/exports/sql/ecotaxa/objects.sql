-- `described_objects` with two unique ids: our `public_id`, and `object_id`, the instrument's where possible.
--
-- requires: described_objects, hash_with_salt
CREATE TEMP TABLE objects AS
SELECT * EXCLUDE (instrument_object_id, anonymous_id),
       -- Copies of one exposure under two blurred deployments would share an id.
       if(count(*) OVER (PARTITION BY anonymous_id) = 1,
          anonymous_id, anonymous_id || '-' || left(hash_with_salt(image_id), 8)) AS public_id,
       if(instrument_object_id NOT NULL AND count(*) OVER (PARTITION BY lower(instrument_object_id)) = 1,
          instrument_object_id, public_id) AS object_id
FROM described_objects
