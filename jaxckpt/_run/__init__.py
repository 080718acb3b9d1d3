"""A run's folder: listing its saves, choosing one, retention, pins, rollback and verifying."""
