"""Run a study's stale stages in parallel, as `dvc repro` would one by one."""
