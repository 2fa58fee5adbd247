"""The desktop studio: a thin client of the engine thread."""
