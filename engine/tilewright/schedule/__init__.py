"""The immutable loop state and the steps that transform it."""
