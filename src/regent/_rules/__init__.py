"""Pure functions of tensor metadata. Nothing here knows that workers exist."""
