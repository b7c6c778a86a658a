"""`apex monitor`: reads a run's events, and keeps its CSV files, plot and page."""
