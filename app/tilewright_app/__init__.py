"""The command line and the studio: thin clients of the engine."""
