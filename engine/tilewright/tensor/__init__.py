"""Tensor expressions: what a computation means, with nothing said of how it runs."""
