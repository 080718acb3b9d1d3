"""Layer names in a form that is the same for PyTorch's, Flax's and Haiku's habits."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import TypeAlias

Words: TypeAlias = tuple[str | int, ...]

_SYNONYMS = {
    spelling: word
    for word, spellings in {
        "query": "q qproj queryproj qlin wq toq",
        "key": "k kproj keyproj klin wk tok",
        "value": "v vproj valueproj vlin wv tov",
        "out": "o oproj outproj outlin wo toout",
        "forward": "forwardrnn fwd",
        "backward": "backwardrnn bwd reverse",
    }.items()
    for spelling in spellings.split()
}


def components(name: str) -> list[str]:
    return [part for part in re.split("[./]", name) if part]


def words(parts: Iterable[str]) -> Words:
    """Gives `("block", 0, "query")` for both `blocks.0.q_proj` and `Block_0/query`."""
    found: list[str | int] = []
    for part in parts:
        text = re.sub(r"(?<=[^\W\d_])_+(?=[^\W\d_])", "", part.casefold())
        pieces = re.findall(r"[0-9]{1,18}|[^\W0-9_]+", text)
        found += [int(p) if p.isascii() and p.isdigit() else _SYNONYMS.get(p, p) for p in pieces]
    result: list[str | int] = []
    for word, following in itertools.zip_longest(found, found[1:]):
        if isinstance(word, str) and isinstance(following, int):
            # A `Sequential` numbers its children bare in PyTorch, and as `layers` in Flax.
            result += [] if (word := word.removesuffix("s")) == "layer" else [word]
        elif word != "cell" or len(found) == 1:
            result.append(word)
    return tuple(result)


def spelling(name: Words) -> str:
    """Returns a text in which it no longer shows where one module's name ends."""
    return "".join(f"<{word}>" if isinstance(word, int) else word for word in name)


def last_name(name: Words) -> Words:
    """Returns the last word, with the numbers after it."""
    starts = [index for index, word in enumerate(name) if isinstance(word, str)]
    return name[starts[-1] :] if starts else name


def shared_start(first: Sequence[object], second: Sequence[object]) -> int:
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def families(names: Iterable[Words]) -> dict[Words, set[int]]:
    """Returns the numbers that follow each start of a name."""
    found: dict[Words, set[int]] = {}
    for name in names:
        for index, word in enumerate(name):
            if isinstance(word, int):
                found.setdefault(name[:index], set()).add(word)
    return found


def natural_order(name: str) -> list[str]:
    return [piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"(\d+)", name)]
