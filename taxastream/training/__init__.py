"""Trains an ensemble: from labelled images and a recipe to a calibrated, registered model version."""
