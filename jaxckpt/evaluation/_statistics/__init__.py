"""Analyses of several sets of predictions: conformal prediction, and comparing runs."""
