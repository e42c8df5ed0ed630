"""One update of a Task under a Plan."""
