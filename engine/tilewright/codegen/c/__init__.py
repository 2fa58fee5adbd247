"""Loop IR as C: portable C99, and OpenCL C."""
