"""A worker: holds the data and runs the commands it is sent, in order."""
