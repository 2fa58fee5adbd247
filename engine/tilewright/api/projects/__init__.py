"""Projects: the file and its lock, what they may run, building them, and what the studio had open."""
