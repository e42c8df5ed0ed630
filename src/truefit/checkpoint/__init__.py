"""Checkpoints on disk: written atomically, checked before use, and free of pickle. See docs/formats.md."""
