"""The loop around the Engine: epochs, validation, callbacks and progress."""
