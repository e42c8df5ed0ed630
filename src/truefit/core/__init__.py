"""The nouns that every layer shares: Task, Plan, errors, and the structure of models and batches."""
