"""Sockets and serialisation: how processes exchange messages."""
