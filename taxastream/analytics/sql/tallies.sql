-- One row per group of `sightings` that all count alike. Reading it takes no pass over `predictions`.
--
-- requires: unfiltered_tallies
CREATE TEMP VIEW tallies AS FROM unfiltered_tallies WHERE is_counted AND is_in_selection
