"""Debug mode, which tests declared types against the data."""
