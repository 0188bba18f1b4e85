# The study's DAG. Settings belong in params.yaml; this file changes only when a method is added.
#
#   plan ─> download ─────────┬─> teacher ──> ine, ine_plus, fge ─┬─> report
#        └> link ─> ingest ───┼─> ste ────────────────────────────┤
#                             └─> transfer ─> ine_l2sp ───────────┘
#
# A stage depends on its own spec, its inputs and the source that can change its result.

vars:  # merged with params.yaml, which may therefore leave these out
  - datasets: {}
    own_datasets: {}
    ine: {variants: {plain: {}}}
    transfer: {variants: {plain: {}}}

stages:
  plan:
    cmd: python -m stages.plan
    params:
      - params.yaml:
    deps:
      - networks
      - stages/plan.py
      - pipeline/ensemblab/config
    outs:  # named singly and kept, or DVC would delete a user's images in plan/ before the stage could refuse them
      - plan/plan.json
      - plan/data: {persist: true}
      - plan/jobs: {persist: true}

  download:
    foreach: ${datasets}
    do:
      cmd: python -m stages.prepare ${key}
      deps:
        - plan/data/${key}.json
        - stages/prepare.py
        - pipeline/ensemblab/sources
        - pipeline/ensemblab/data/store.py
        - pipeline/ensemblab/data/preprocessing.py
        - pipeline/ensemblab/data/about.py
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
        - stages/link.py
        - pipeline/ensemblab/sources
        - pipeline/ensemblab/data/store.py
        - pipeline/ensemblab/data/preprocessing.py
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
        - stages/prepare.py
        - pipeline/ensemblab/sources
        - pipeline/ensemblab/data/store.py
        - pipeline/ensemblab/data/preprocessing.py
        - pipeline/ensemblab/data/about.py
      outs:
        - data/${key}/arrays
        - data/${key}/about

  teacher:
    matrix:
      method: [sgd, sgd_teacher, swa]
      dataset: ${ine.datasets}
      model: ${ine.models}
      seed: ${seeds}
    cmd: python -m stages.train ${item.dataset}/${item.model}/${item.method}/seed${item.seed}
    deps:
      - plan/jobs/${item.dataset}/${item.model}/${item.method}/seed${item.seed}.json
      - data/${item.dataset}/arrays
      - pipeline/ensemblab/data
      - pipeline/ensemblab/models
      - pipeline/ensemblab/training
      - pipeline/ensemblab/results
      - pipeline/ensemblab/methods/sgd.py
      - pipeline/ensemblab/methods/swa.py
    outs:
      - runs/${item.dataset}/${item.model}/${item.method}/seed${item.seed}

  ine:
    matrix:
      dataset: ${ine.datasets}
      model: ${ine.models}
      variant: ${ine.variants}
      seed: ${seeds}
    cmd: python -m stages.train ${item.dataset}/${item.model}/ine-${item.variant}/seed${item.seed}
    deps:
      - plan/jobs/${item.dataset}/${item.model}/ine-${item.variant}/seed${item.seed}.json
      - data/${item.dataset}/arrays
      - runs/${item.dataset}/${item.model}/sgd_teacher/seed${item.seed}/weights
      - pipeline/ensemblab/data
      - pipeline/ensemblab/models
      - pipeline/ensemblab/training
      - pipeline/ensemblab/results
      - pipeline/ensemblab/methods/ine.py
      - pipeline/ensemblab/methods/objectives.py
    outs:
      - runs/${item.dataset}/${item.model}/ine-${item.variant}/seed${item.seed}

  ine_plus:
    matrix:
      dataset: ${ine.datasets}
      model: ${ine.models}
      variant: ${ine.variants}
      seed: ${seeds}
    cmd: python -m stages.train ${item.dataset}/${item.model}/ine_plus-${item.variant}/seed${item.seed}
    deps:
      - plan/jobs/${item.dataset}/${item.model}/ine_plus-${item.variant}/seed${item.seed}.json
      - data/${item.dataset}/arrays
      - runs/${item.dataset}/${item.model}/swa/seed${item.seed}/weights
      - pipeline/ensemblab/data
      - pipeline/ensemblab/models
      - pipeline/ensemblab/training
      - pipeline/ensemblab/results
      - pipeline/ensemblab/methods/ine.py
      - pipeline/ensemblab/methods/objectives.py
    outs:
      - runs/${item.dataset}/${item.model}/ine_plus-${item.variant}/seed${item.seed}

  fge:
    matrix:
      dataset: ${ine.datasets}
      model: ${ine.models}
      seed: ${seeds}
    cmd: python -m stages.train ${item.dataset}/${item.model}/fge/seed${item.seed}
    deps:
      - plan/jobs/${item.dataset}/${item.model}/fge/seed${item.seed}.json
      - data/${item.dataset}/arrays
      - runs/${item.dataset}/${item.model}/sgd_teacher/seed${item.seed}/weights
      - pipeline/ensemblab/data
      - pipeline/ensemblab/models
      - pipeline/ensemblab/training
      - pipeline/ensemblab/results
      - pipeline/ensemblab/methods/fge.py
    outs:
      - runs/${item.dataset}/${item.model}/fge/seed${item.seed}

  ste:
    matrix:
      method: [dense, dropout, ste_dropout, ste_dropconnect]
      dataset: ${ste.datasets}
      model: ${ste.models}
      seed: ${seeds}
    cmd: python -m stages.train ${item.dataset}/${item.model}/${item.method}/seed${item.seed}
    deps:
      - plan/jobs/${item.dataset}/${item.model}/${item.method}/seed${item.seed}.json
      - data/${item.dataset}/arrays
      - pipeline/ensemblab/data
      - pipeline/ensemblab/models
      - pipeline/ensemblab/training
      - pipeline/ensemblab/results
      - pipeline/ensemblab/methods/ste.py
    outs:
      - runs/${item.dataset}/${item.model}/${item.method}/seed${item.seed}

  transfer:
    matrix:
      method: [l2, l2_swa, l2sp, l2sp_teacher]
      dataset: ${transfer.datasets}
      model: ${transfer.models}
      seed: ${seeds}
    cmd: python -m stages.train ${item.dataset}/${item.model}/${item.method}/seed${item.seed}
    deps:
      - plan/jobs/${item.dataset}/${item.model}/${item.method}/seed${item.seed}.json
      - data/${item.dataset}/arrays
      - pipeline/ensemblab/data
      - pipeline/ensemblab/models
      - pipeline/ensemblab/training
      - pipeline/ensemblab/results
      - pipeline/ensemblab/methods/transfer.py
      - pipeline/ensemblab/methods/swa.py
    outs:
      - runs/${item.dataset}/${item.model}/${item.method}/seed${item.seed}

  ine_l2sp:
    matrix:
      dataset: ${transfer.datasets}
      model: ${transfer.models}
      variant: ${transfer.variants}
      seed: ${seeds}
    cmd: python -m stages.train ${item.dataset}/${item.model}/ine_l2sp-${item.variant}/seed${item.seed}
    deps:
      - plan/jobs/${item.dataset}/${item.model}/ine_l2sp-${item.variant}/seed${item.seed}.json
      - data/${item.dataset}/arrays
      - runs/${item.dataset}/${item.model}/l2sp_teacher/seed${item.seed}/weights
      - pipeline/ensemblab/data
      - pipeline/ensemblab/models
      - pipeline/ensemblab/training
      - pipeline/ensemblab/results
      - pipeline/ensemblab/methods/ine_l2sp.py
      - pipeline/ensemblab/methods/ine.py
      - pipeline/ensemblab/methods/objectives.py
      - pipeline/ensemblab/methods/transfer.py
      - pipeline/ensemblab/methods/swa.py
    outs:
      - runs/${item.dataset}/${item.model}/ine_l2sp-${item.variant}/seed${item.seed}

  report:
    cmd: python -m stages.report
    deps:
      - plan/plan.json
      - data
      - runs
      - stages/report.py
      - pipeline/ensemblab/analysis
      - pipeline/ensemblab/report
      - pipeline/ensemblab/results
      - pipeline/ensemblab/tracking
      - pipeline/ensemblab/config
      - pipeline/ensemblab/data
    outs:
      - reports/index.html
      - reports/runs.csv: {cache: false}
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
