"""Graphs as cards and arrows: what they hold, where they go, and their view."""
