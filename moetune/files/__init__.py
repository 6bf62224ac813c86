"""Reading and writing text, JSON and CSV files within stated limits."""
