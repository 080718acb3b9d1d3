"""Makes values safe for the cells of a CSV file: a cell never becomes a formula."""

from jaxckpt._display import printable

_FORMULA_STARTS = ("=", "+", "-", "@")


def without_formula(text: str) -> str:
    """Puts a quote before text that a spreadsheet would run as a formula."""
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def csv_cell(value: object) -> object:
    """Returns a number or None as it is, and any other value as text that is safe to print."""
    if isinstance(value, int | float | None):
        return value
    return without_formula(printable(value))
