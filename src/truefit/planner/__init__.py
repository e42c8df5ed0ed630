"""The search for the fastest Plan inside a budget."""
