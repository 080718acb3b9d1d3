"""Turns a parsed pickle into values, by rules that stand in for the functions it names."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from jaxckpt._errors import CheckpointError, UnsafePickleError
from jaxckpt._formats.parsing import parsing
from jaxckpt._formats.pickle_parser import Blob, OldString, ParsedPickle, PickleCall, PickleGlobal
from jaxckpt._formats.source import Source
from jaxckpt._storage.location import Reader
from jaxckpt._tree.nodes import MAX_DEPTH, Array

Rule: TypeAlias = Callable[["Resolver", PickleCall], Any]

# A few bytes can refer to one list a billion times over. Real files come nowhere near this.
_SPARE_VALUES = 1_000_000
_VALUES_A_BYTE = 4


class Resolver:
    """Resolves one pickle. Arrays come out as `Array` nodes that have yet to be read."""

    def __init__(self, reader: Reader, find_rule: Callable[[PickleGlobal], Rule | None]) -> None:
        self.reader = reader
        self.find_rule = find_rule
        self.resolved: dict[PickleCall | Blob, Any] = {}
        self._depth = 0
        self._budget = _SPARE_VALUES

    def run(self, parsed: ParsedPickle) -> Any:
        self.admit(parsed.globals)
        self._budget += _VALUES_A_BYTE * (parsed.end - parsed.start)
        with parsing(self.reader.location, "pickle"):
            return self(parsed.value)

    def admit(self, names: list[PickleGlobal]) -> None:
        """Refuses a pickle that names anything without a rule, even if it then discards it."""
        if unknown := [name for name in names if self.find_rule(name) is None]:
            raise self.refusal(", ".join(map(str, unknown[:10])))

    def refusal(self, what: str) -> UnsafePickleError:
        return UnsafePickleError(
            f"{self.reader.location} uses {what}, which jaxckpt does not load, because that could "
            "run the file's code. If you trust the file, pass trusted=True."
        )

    def unknown(self, record: PickleCall | PickleGlobal) -> Any:
        """Returns the value of a record that no rule covers."""
        name = record.function if isinstance(record, PickleCall) else record
        raise self.refusal(
            str(name) if isinstance(name, PickleGlobal) else "an object as a function"
        )

    def __call__(self, record: Any) -> Any:
        self._spend()
        if isinstance(record, OldString):
            try:
                return record.decode()
            except UnicodeDecodeError:
                return record.decode("latin-1")
        if isinstance(record, PickleGlobal):
            return self.unknown(record)
        if not isinstance(record, PickleCall | Blob | list | tuple):
            return record
        if isinstance(record, PickleCall | Blob) and record in self.resolved:
            return self.resolved[record]
        with self.deeper():
            return self._compound(record)

    def _spend(self) -> None:
        self._budget -= 1
        if self._budget < 0:
            raise CheckpointError(
                f"{self.reader.location} expands to over {_SPARE_VALUES:,} values more than its "
                "size allows, by repeating references."
            )

    @contextlib.contextmanager
    def deeper(self) -> Iterator[None]:
        if self._depth >= MAX_DEPTH:
            raise CheckpointError(
                f"{self.reader.location} is nested over {MAX_DEPTH} deep, or contains itself."
            )
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def apply(self, call: PickleCall) -> Any:
        rule = self.find_rule(call.function) if isinstance(call.function, PickleGlobal) else None
        return self.unknown(call) if rule is None else rule(self, call)

    def _compound(self, record: PickleCall | Blob | list[Any] | tuple[Any, ...]) -> Any:
        if isinstance(record, list | tuple):
            return type(record)([self(item) for item in record])
        if isinstance(record, Blob):
            value: Any = self.reader.read(record.offset, record.size)
        else:
            value = self.apply(record)
        # Containers are resolved anew at each reference, so that the budget counts them.
        if isinstance(value, Array | bytes | bytearray):
            self.resolved[record] = value
        return value

    def now(self, record: Any) -> Any:
        """Resolves a record and reads its arrays, for a place where no later walk would look."""
        value = self(record)
        if isinstance(value, str | int):
            return value
        return Source.of(value, str(self.reader.location)).load()

    def pairs(self, call: PickleCall) -> list[tuple[Any, Any]]:
        """Returns the items that the pickle sets on an object."""
        return [(self.now(key), self(value)) for key, value in call.items]

    def fields(self, record: Any) -> dict[str, Any]:
        """Returns a dict's records by name, still unresolved."""
        # Python 2 gave an OrderedDict its items as a list of pairs.
        pairs = [*(record.args[0] if record.args else ()), *record.items]
        return {self(key): value for key, value in pairs}
