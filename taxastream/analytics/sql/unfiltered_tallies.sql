-- One row per raw tally with its site's and sample's columns, whether or not it is counted and selected.
--
-- requires: raw_tallies, add_site_columns
CREATE TEMP TABLE unfiltered_tallies AS FROM add_site_columns(raw_tallies)
