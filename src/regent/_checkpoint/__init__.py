"""Save and load training state: on disk, in other ranks' memory, and as safetensors."""
