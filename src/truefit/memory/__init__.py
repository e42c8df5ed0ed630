"""Measuring memory, recording what a pass allocates, and extending that record to any number of rows."""
