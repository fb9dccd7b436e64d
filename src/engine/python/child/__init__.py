"""The Python process of a worker. Its source is inside the binary, and `boot` loads it."""
