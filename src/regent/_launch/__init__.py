"""Starting and stopping workers, and wiring them to a controller."""
