"""A machine as data."""
