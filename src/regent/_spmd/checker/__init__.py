"""What `typecheck` runs: the function mode, the dispatch mode and their special cases."""
