"""Changes the recorded outputs where 0.1.0 was wrong. CHANGELOG.md lists each of these changes."""

DWCA = "export dwca out-dwca"
CAMTRAP_DP = "export camtrap-dp out-camtrap"
ECOTAXA = "export ecotaxa out-ecotaxa --deployment pier --deployment bay"
MEGADETECTOR = "export megadetector out-megadetector/timelapse.json"


def apply_corrections(recorded):
    exports = recorded["exports"]
    correct_darwin_core(exports[DWCA])
    correct_camtrap_dp(exports[CAMTRAP_DP])
    # EcoTaxa's default formula takes litres.
    for row in exports[ECOTAXA]["ecotaxa_taxastream.tsv"][1:]:
        row["sample_tot_vol"] = f"{float(row['sample_tot_vol']) * 1000:g}"
    # An empty list would tell other tools that this frame has had a person check.
    frames = exports[MEGADETECTOR]["timelapse.json"]
    frames[:] = [frame for frame in frames if frame["detections"]]
    return recorded


def renumber_occurrences(tables):
    """Replace each `occurrenceID` by its row's index. The ids of 0.1.0 were not unique among publishers."""
    if "occurrence.csv" not in tables:
        return tables
    indexes = {row["occurrenceID"]: index for index, row in enumerate(tables["occurrence.csv"])}
    measurements = tables["extendedmeasurementorfact.csv"]
    for row in tables["occurrence.csv"] + measurements:
        row["occurrenceID"] = indexes[row["occurrenceID"]] if row["occurrenceID"] else -1
    measurements.sort(key=lambda row: row["occurrenceID"])
    return tables


def correct_darwin_core(tables):
    for row in renumber_occurrences(tables)["occurrence.csv"]:
        # The term names people, and not software.
        if row["identifiedBy"] == "taxastream":
            row["identifiedBy"] = ""
        # The frame of this event has one box, which counts also under a person's label.
        if row["eventID"] == "8522e7044e5a221150b7f090":
            row["individualCount"] = "1"


def correct_camtrap_dp(tables):
    # A detector's result that 0.1.0 stored is no person check, so these frames lose their files.
    for row in tables["media.csv"]:
        if row["fileName"] in ("IMG0.JPG", "IMG1.JPG", "IMG3.JPG"):
            del tables[row["filePath"]]
            row |= {"filePublic": "false", "mediaComments": "The file is not in this package."}
    # A count is a person's or the number of boxes. Of the frames without a machine's box, one has a box.
    for row in tables["observations.csv"]:
        if row["eventStart"].startswith("2024-05-03") and row["scientificName"] == "Cyclops":
            row["count"] = "1"
        elif row["eventStart"] >= "2024-05-05":
            row["count"] = ""
