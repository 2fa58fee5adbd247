"""Tilewright: an auto-scheduling compiler for neural networks."""
