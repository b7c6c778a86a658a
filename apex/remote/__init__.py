"""The run's side of clients, which are simulators that own their loop."""
