"""Questions that the studio asks. None of them blocks the event loop."""
