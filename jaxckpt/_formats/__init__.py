"""Readers for every checkpoint format, behind the interface `source.Source`.

No reader runs code from a file, unless the caller passes `trusted=True` for a pickle.
"""
