"""Running a batch in pieces that add up to the loss and the gradient of the whole, or refusing to.

`watch` follows a piece through the user's code, by the rules in `rows`, and writes its loss as a `formula` over sums.
`terms` and `two_passes` are the two exact methods. `check` tests one on a few rows, and `splitter` chooses.
"""
