"""From loop IR to object code, and linking."""
