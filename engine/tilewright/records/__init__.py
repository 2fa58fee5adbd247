"""The SQLite database of trials and plans."""
