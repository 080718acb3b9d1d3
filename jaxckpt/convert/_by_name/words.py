"""Normalises layer names, so that PyTorch's, Flax's and Haiku's spellings compare equal."""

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
    """Returns `("block", 0, "query")` for both `blocks.0.q_proj` and `Block_0/query`."""
    found: list[str | int] = []
    for part in parts:
        text = re.sub(r"(?<=[^\W\d_])_+(?=[^\W\d_])", "", part.casefold())
        pieces = re.findall(r"[0-9]{1,18}|[^\W0-9_]+", text)
        found += [int(p) if p.isascii() and p.isdigit() else _SYNONYMS.get(p, p) for p in pieces]
    result: list[str | int] = []
    for word, following in itertools.zip_longest(found, found[1:]):
        if isinstance(word, str) and isinstance(following, int):
            # A `Sequential` calls its first child `0` in PyTorch, and `layers_0` in Flax.
            if word not in ("layer", "layers"):
                result.append(word.removesuffix("s"))
        elif word != "cell" or len(found) == 1:
            result.append(word)
    return tuple(result)


def spelling(name: Words) -> str:
    """Joins the words of a name, so that `self_attn.q` and `self.attn.q` compare equal."""
    return "".join(f"<{word}>" if isinstance(word, int) else word for word in name)


def last_name(name: Words) -> Words:
    """Returns the last word, with the numbers after it."""
    starts = [index for index, word in enumerate(name) if isinstance(word, str)]
    return name[starts[-1] :] if starts else name


def shared_start(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns the length of the common prefix."""
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def families(names: Iterable[Words]) -> dict[Words, set[int]]:
    """Returns, for each prefix that a number follows in some name, all such numbers."""
    found: dict[Words, set[int]] = {}
    for name in names:
        for index, word in enumerate(name):
            if isinstance(word, int):
                found.setdefault(name[:index], set()).add(word)
    return found


def natural_order(name: str) -> list[str]:
    """A sort key that puts `Dense_2` before `Dense_10`."""
    return [piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"(\d+)", name)]
