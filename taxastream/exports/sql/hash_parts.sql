-- An id of 24 hexadecimal digits for a list of texts. Published ids depend on it, so it must not change.
CREATE TEMP MACRO hash_parts(parts) AS left(sha256(to_json(parts)::TEXT), 24)
