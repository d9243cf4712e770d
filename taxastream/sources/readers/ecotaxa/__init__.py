"""EcoTaxa tables, as ZooScan, PlanktoScope, UVP, FlowCam and the EcoTaxa server write them."""
