"""What a run shows: its CSV files, plots, page and progress view, and `apex monitor`, which keeps them."""
