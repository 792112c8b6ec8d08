"""Breakpoints in remote code: pdb runs where the code does, and talks through the controller."""
