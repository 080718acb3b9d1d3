"""Users' own pickles of a `SaveInfo` may name this module, so it stays importable here."""

from jaxckpt._run.info import SaveInfo

__all__ = ["SaveInfo"]
