"""The script's own code on the workers: functions, objects and pipes."""
