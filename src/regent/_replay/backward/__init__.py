"""Replay a backward pass that has come before, with one command.

The second time that a pass has some key, it runs as usual while its commands are noted. From then
on they are a program on the workers, and autograd only walks the graph.
"""
