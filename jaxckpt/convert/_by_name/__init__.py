"""Matching without a run: by names, by shapes and by the caller's rules."""
