"""The promise, in every set-up that the manual lists as supported."""
