"""Matches layers without running either model, by their names and shapes and the caller's rules.

`match` drives the steps. `entries` lists what is to be paired, under names that `words` normalises.
`pairing` pairs the entries, and `given` applies the caller's layouts. `layouts`, `axes` and
`flattening` choose a layout for each pair, and `scales` looks for norms that differ by 1. Where a
choice remains, `advice`, `order` and `fusion` word an error with the argument that would settle it.
"""
