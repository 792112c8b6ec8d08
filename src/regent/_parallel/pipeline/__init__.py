"""Pipeline parallelism. `actions`, `orders`, `timeline` and `schedule` are data, without torch."""
