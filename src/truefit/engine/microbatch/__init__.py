"""Running a batch in micro-batches that add up to the loss and the gradient of the whole.

`splitter` takes the first way that passes its `proof` and `self_check`: gradient accumulation (`accumulate` and
`whole_counts`), gradient caching (`grad_cache`) or `split_calls`.
"""
