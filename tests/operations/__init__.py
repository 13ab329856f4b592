"""Work on stored events: the worker, replay, export, import and pruning."""
