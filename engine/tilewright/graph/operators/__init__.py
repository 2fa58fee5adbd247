"""Operators as tensor expressions, free of any file format. They say what is computed, never how."""
