"""Tools that look at a program, and that no program needs."""
