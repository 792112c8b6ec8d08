"""Gradients one at a time, so that a script can communicate while backward goes on."""
