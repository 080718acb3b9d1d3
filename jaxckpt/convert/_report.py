"""Users' own pickles of a `Report` may name this module, so it stays importable here."""

from jaxckpt._loading.report import Report

__all__ = ["Report"]
