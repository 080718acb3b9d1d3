"""Users' own pickles of a `Keep` may name this module, so it stays importable here."""

from jaxckpt._run.keep import Keep

__all__ = ["Keep"]
