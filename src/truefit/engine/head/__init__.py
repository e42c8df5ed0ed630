"""The output layer and its cross-entropy as one step, so that the full logits never exist."""
