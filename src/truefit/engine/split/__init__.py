"""Running a batch in pieces that add up to the loss and the gradient of the whole, or refusing to.

`watch` follows a piece through the user's code, by the rules in `rows`, and writes its loss as a `formula` over sums.
`terms`, `two_passes` and `whole_counts` are the exact methods. `check` tests one on a few rows, `leftovers` included,
and `splitter` chooses.
"""
