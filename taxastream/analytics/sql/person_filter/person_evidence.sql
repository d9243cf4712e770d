-- One row per finding about an exposure, or about a duplicate that was merged into it.
--
-- requires: direct_evidence, former_exposures
CREATE TEMP VIEW person_evidence AS
FROM direct_evidence
UNION ALL
SELECT merged.exposure_id, finding, replace(clearance_id, former_id, merged.exposure_id)
FROM direct_evidence JOIN former_exposures merged ON former_id = direct_evidence.exposure_id
