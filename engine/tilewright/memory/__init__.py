"""Pools, liveness, planners and the overlap checker."""
