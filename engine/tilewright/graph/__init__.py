"""The model graph, its operators, and the passes that turn it into kernels."""
