"""Today's code against what a release stored, and beside a release's processes."""
