-- A text of at most 249 characters that stays distinct. EcoTaxa holds 255 in an id and 250 in a free column, and
-- the guard against formulas may add one.
--
-- requires: hash_parts
CREATE TEMP MACRO shorten_text(text) AS
    if(len(text) > 249, left(text, 224) || '-' || hash_parts([text]), text)
