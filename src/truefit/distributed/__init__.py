"""Training in several processes: pipeline stages, data-parallel replicas, and sharded parameters."""
