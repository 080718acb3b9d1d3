"""Matches layers without running either model, by their names and shapes and the caller's rules.

`match` drives the steps. `entries` lists what is to be paired, under names that `words` normalises.
`pairing` pairs the entries, and `layouts` and `flattening` choose a layout for each pair. Where a
choice remains, `advice` and `fusion` word an error with the argument that would settle it.
"""
