"""The top floor: what the studio, the command line and the Python API share."""
