"""Run a script with no workers, and predict what they would have done."""
