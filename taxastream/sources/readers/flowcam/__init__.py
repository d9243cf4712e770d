"""FlowCam runs."""
