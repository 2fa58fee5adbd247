"""Sketch rules, cost models, and the policy that spends a budget."""
