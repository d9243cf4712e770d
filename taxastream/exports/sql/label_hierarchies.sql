-- One row per current human label, with a hierarchy that was given with it, or null.
--
-- requires: current_labels
SELECT label, max(hierarchy) AS hierarchy FROM current_labels GROUP BY ALL
