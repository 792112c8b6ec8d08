"""The controller's session with its workers. Nothing here imports torch."""
