"""Tiny models of many families, with their real losses, each against a plain loop.

`python -m tests.zoo [NAME ...]` prints their table.
"""
