-- One row per exposure with evidence that no clearance overrides.
--
-- requires: person_evidence, clearances
CREATE TEMP TABLE exposure_findings AS
SELECT exposure_id,
       bool_or(finding = 'person') AS has_person,
       bool_or(finding = 'possible_person') AS has_possible_person,
       bool_or(finding = 'restricted') AS is_restricted,
       bool_or(finding = 'vehicle') AS has_vehicle
FROM person_evidence ANTI JOIN clearances USING (clearance_id)
GROUP BY exposure_id
