"""Place models on meshes: plans, FSDP, pipelines and clipping."""
