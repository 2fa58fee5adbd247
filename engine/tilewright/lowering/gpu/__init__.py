"""Lowering for GPUs: from loops that are bound to blocks and threads, to launches with barriers."""
