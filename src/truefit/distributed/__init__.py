"""Stages, replicas and shards: the processes of one run, and what passes between them."""
