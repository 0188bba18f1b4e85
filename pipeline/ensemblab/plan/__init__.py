"""From params.yaml to arms, and from arms to jobs."""
