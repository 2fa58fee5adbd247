"""Operators that take several nodes: between them a size is found in the data, or a state is read."""
