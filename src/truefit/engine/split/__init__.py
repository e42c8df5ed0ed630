"""Running a batch in micro-batches that add up to the loss and the gradient of the whole.

`splitter` chooses. `terms`, `two_passes` and `whole_counts` accumulate, by the `formula` that the `watch` writes, once
the `proof` and the `check` have passed. `calls` serves every other step. The `tracker` shows both that rows stay apart.
"""
