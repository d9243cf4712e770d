-- One row per site and taxon that gets a row in each of the site's cells.
--
-- requires: sites, deployment_models, label_taxa, tallies
CREATE TEMP TABLE site_taxa AS
SELECT site, taxon_id
FROM sites JOIN deployment_models USING (deployment) JOIN label_taxa USING (model_version)
WHERE is_learned
UNION
-- A taxon that only people have named at one site is reported for the other sites of that kind too.
SELECT site, taxon_id
FROM sites
JOIN (SELECT DISTINCT is_camera, taxon_id FROM tallies JOIN label_taxa USING (model_version, label)
      WHERE NOT is_learned AND NOT is_out_of_domain AND kind != 'unclassified') USING (is_camera)
UNION
SELECT site, taxon_id FROM tallies JOIN label_taxa USING (model_version, label) WHERE kind = 'unclassified'
UNION
-- An audit's estimate starts from the model's label of each image that has no other.
SELECT site, taxon_id
FROM tallies
JOIN label_taxa ON label_taxa.model_version = tallies.model_version AND label_taxa.label = model_label
WHERE is_out_of_domain
