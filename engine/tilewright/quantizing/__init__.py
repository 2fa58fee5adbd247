"""From a float model and samples of its inputs to an int8 model."""
