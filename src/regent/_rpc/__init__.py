"""Sockets and serialisation: how processes exchange messages.

There are three kinds of socket, each for a constraint that the others do not meet:

    channels     Unix streams, for the engine's processes on one host: the lowest latency
    connections  Unix packets, for actors on one host: they pass descriptors of shared memory
    zeromq       the controller's link to agents, and all between hosts: queueing, and CURVE

Code is pickled by `pickling`, which never imports torch, and tensors are copied by `payload`.
"""
