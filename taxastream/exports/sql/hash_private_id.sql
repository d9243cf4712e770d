-- The published form of an id that contains a hash of its deployment's name, which blurring must hide.
--
-- requires: hash_parts, hash_with_salt
CREATE TEMP MACRO hash_private_id(private_id, is_blurred) AS
    if(is_blurred, hash_with_salt(private_id), hash_parts([private_id]))
