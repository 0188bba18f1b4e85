"""Typed parameters, and the plan that turns them into one spec for each job."""
