"""The metrics of one set of predictions, with a module for each task."""
