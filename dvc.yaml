# The study's pipeline. Settings belong in params.yaml, and no edit there needs one here.
#
#   plan ─> download ───────┬─> teacher ─> ine ─┬─> aggregate ─> evaluate ─> report
#        └> link ─> ingest ─┼─> ste ────────────┤
#                           ├─> transfer ───────┤
#                           └─> compare ────────┘
#
# Each training stage, or phase, tunes and trains its arms in parallel. It trains only the runs that are not stored yet.

vars:  # merged with params.yaml, which may therefore leave these out
  - {datasets: {}, own_datasets: {}}

stages:
  plan:  # checks params.yaml, and lists every job
    cmd: python -m stages.plan
    params:
      - params.yaml:
    deps:
      - methods
      - networks
      - pipeline/ensemblab
    outs:  # named singly and kept, or DVC would delete a user's images in plan/ before the stage could refuse them
      - plan/plan.json
      - plan/data: {persist: true}
      - plan/phases: {persist: true}

  download:
    foreach: ${datasets}
    do:
      cmd: python -m stages.prepare ${key}
      deps:
        - plan/data/${key}.json
        - pipeline/ensemblab/sources
        - pipeline/ensemblab/data
      outs:
        - data/${key}/arrays
        - data/${key}/about

  link:  # DVC sees a CSV but not the images that it lists, so `ingest` also depends on links to them
    foreach: ${own_datasets}
    do:
      cmd: python -m stages.link ${key}
      deps:
        - plan/data/${key}.json
        - ${item.path}
        - pipeline/ensemblab/sources
        - pipeline/ensemblab/data
      outs:
        - links/${key}: {cache: false, persist: true}

  ingest:
    foreach: ${own_datasets}
    do:
      cmd: python -m stages.prepare ${key}
      deps:
        - plan/data/${key}.json
        - ${item.path}
        - links/${key}
        - pipeline/ensemblab/sources
        - pipeline/ensemblab/data
      outs:
        - data/${key}/arrays
        - data/${key}/about

  teacher:  # SGD, SWA, and the shorter SGD run that INE starts from
    cmd: python -m stages.train teacher
    deps: [plan/phases/teacher.json, data]
    outs: [trained/teacher]

  ine:  # INE, INE+ and FGE, from those teachers
    cmd: python -m stages.train ine
    deps: [plan/phases/ine.json, data, trained/teacher]
    outs: [trained/ine]

  ste:  # STE layers, against dropout and no regularisation
    cmd: python -m stages.train ste
    deps: [plan/phases/ste.json, data]
    outs: [trained/ste]

  transfer:  # L², L²-SP and INE, from pretrained weights
    cmd: python -m stages.train transfer
    deps: [plan/phases/transfer.json, data]
    outs: [trained/transfer]

  compare:  # any other methods, yours included
    cmd: python -m stages.train compare
    deps: [plan/phases/compare.json, data]
    outs: [trained/compare]

  aggregate:  # gathers the runs, and trains the further seeds of a second look
    cmd: python -m stages.aggregate
    deps: [plan/plan.json, trained/teacher, trained/ine, trained/ste, trained/transfer, trained/compare]
    outs:
      - runs: {persist: true}
      - tuning: {persist: true}
      - plan/chosen.json
      - plan/jobs: {persist: true}

  evaluate:  # shows the runs shifted and unfamiliar images, if params.yaml asks for that
    cmd: python -m stages.evaluate
    deps:
      - plan/plan.json
      - data
      - runs
      - pipeline/ensemblab
    outs:
      - evaluation: {persist: true}

  report:
    cmd: python -m stages.report
    deps:
      - plan/plan.json
      - plan/chosen.json
      - data
      - runs
      - evaluation
      - pipeline/ensemblab
    outs:
      - reports/index.html
      - reports/labels.html
      - reports/predictions.csv
      - reports/best.json: {cache: false}
      - reports/runs.csv: {cache: false}
      - reports/comparisons.csv: {cache: false}
      - reports/tuning.csv: {cache: false}
      - reports/looks.json: {cache: false, persist: true}  # remembers the seeds that earlier reports judged
      - reports/tables: {cache: false}
      - reports/figures: {cache: false}
      - reports/curves: {cache: false}
      - reports/summary.json: {cache: false}
    metrics:
      - reports/metrics: {cache: false}

plots:
  - reports/curves/accuracy.csv:
      template: reports/curves/template.json
      x: epoch
      y: heldout_accuracy
      title: Held-out accuracy (%), mean over seeds
  - reports/curves/kl.csv:
      template: reports/curves/template.json
      x: epoch
      y: kl
      title: KL divergence (nats), mean over seeds
