"""The public API of the exchange formats.

Each `export_*` function logs its plan to `taxastream`, writes `out`, and returns the plan.
"""

from taxastream.exports.camtrap_dp import export_camtrap_dp
from taxastream.exports.dwca import export_dwca
from taxastream.exports.ecotaxa import export_ecotaxa
from taxastream.exports.folders import export_folders
from taxastream.exports.megadetector import export_megadetector
from taxastream.exports.plan import ExportPlan, IncompleteError
from taxastream.exports.privacy import Privacy

__all__ = [
    "ExportPlan",
    "IncompleteError",
    "Privacy",
    "export_camtrap_dp",
    "export_dwca",
    "export_ecotaxa",
    "export_folders",
    "export_megadetector",
]
