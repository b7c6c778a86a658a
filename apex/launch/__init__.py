"""`apex train`, fleets of actors and `apex server`: what starts other processes and keeps them running."""
