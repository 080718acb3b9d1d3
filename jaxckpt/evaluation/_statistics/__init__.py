"""The analysis functions: metrics with slices and intervals, comparisons, and calibration."""
