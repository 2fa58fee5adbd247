"""From a loop state to loop IR, one pass a file."""
