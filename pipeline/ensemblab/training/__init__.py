"""The one training loop, with its schedules, checkpoints and device set-up."""
