"""Writes predictions to a run's folder, and reads them back."""
