"""Moving bytes: control sockets, tensor payloads and collectives."""
