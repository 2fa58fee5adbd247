"""Files that ship with Tilewright: the C runtime, target profiles, examples and artwork."""
