-- One row: the extent of the events as they are published, so that it is blurred too.
--
-- requires: dwca_events
SELECT min(decimalLongitude) AS west, max(decimalLongitude) AS east,
       max(decimalLatitude) AS north, min(decimalLatitude) AS south
FROM dwca_events
