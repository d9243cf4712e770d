"""The Ray Serve application: intakes that read and store, in front of replicas that classify."""
