"""The tags by which the mirror knows its runs again. docs/tracking.md has those that are for people."""

UID = "ensemblab.uid"
NAME = "ensemblab.name"  # what the run is called while it is the study's current one
SOURCES = "ensemblab.source_uids"  # of a derived run
EXPERIMENTS = "ensemblab.experiments"  # of a report: every DVC experiment that gave it
PAGE = "ensemblab.page"  # of a report: the digest of what was added to index.html
ROLE, CURRENT = "role", "current"
PARENT = "mlflow.parentRunId"
SWEEP, SHARED = "sweep.", "shared"  # `sweep.NAME` is the experiment of the point that used the run, or `shared`
REPORT = "report"
TUNING = "tuning"  # the role of a search and of its trials
TRIALS = "ensemblab.trial_uids"  # of a search
