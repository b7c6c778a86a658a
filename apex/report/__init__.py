"""CSV files, plots and terminal views."""
