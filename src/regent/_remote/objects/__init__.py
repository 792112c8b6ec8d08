"""Objects that live on the workers. All are thin layers over `OpaqueRef`."""
