"""A run's shared state: manifest, counters, weights, leases, events and checkpoints."""
