"""Matplotlib plots of a run's history and of its predictions."""
