"""Custom schedule rules to start from. None is loaded unless the user names its file."""
