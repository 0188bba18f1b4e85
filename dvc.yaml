# The study's DAG. Settings belong in params.yaml, and no edit there needs one here.
#
#   plan ─> download ─────────┬─> train ─> student ─────────────────────────────┬─> evaluate ─> report
#        └> link ─> ingest ───┼─> baseline, sgd_teacher ─> ine, ine_plus, fge ──┤
#                             ├─> ste ──────────────────────────────────────────┤
#                             └─> transfer ─> ine_l2sp ─────────────────────────┘
#
# With tuning, `tune` and `tune_student` come between the data and `choose`, which every job waits for.
# A job depends on its key, its data and its teacher's weights. The key has the revisions of the code that it uses.

vars:  # merged with params.yaml, which may therefore leave these out
  - datasets: {}
    own_datasets: {}
    ine: {variants: {plain: {}}}
    transfer: {variants: {plain: {}}}
  - stages/grids.json  # each section's data sets and models, as the plan last found them

stages:
  plan:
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
      - tuning/.keys: {persist: true}
      - stages/grids.json: {cache: false, persist: true}

  expand:  # runs the stages that a new plan has added since DVC read this file. Being second here, it runs second
    cmd: python -m stages.expand
    deps:
      - stages/grids.json
    outs:
      - runs/.expanded: {persist: true}

  download:
    foreach: ${datasets}
    do:
      cmd: python -m stages.prepare ${key}
      deps:
        - plan/data/${key}.json
        - pipeline/ensemblab/sources
        - pipeline/ensemblab/data/store.py
        - pipeline/ensemblab/data/preprocessing.py
        - pipeline/ensemblab/data/about.py
        - pipeline/ensemblab/data/held_out.py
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
        - pipeline/ensemblab/sources
        - pipeline/ensemblab/data/store.py
        - pipeline/ensemblab/data/preprocessing.py
        - pipeline/ensemblab/data/about.py
        - pipeline/ensemblab/data/held_out.py
      outs:
        - data/${key}/arrays
        - data/${key}/about

  tune:  # a trial of an arm's settings, scored on validation images
    foreach: ${grids.tune}
    do:
      cmd: python -m stages.train ${item.run}
      deps:
        - tuning/.keys/${item.run}.json
        - data/${item.dataset}/arrays
      outs:
        - tuning/${item.run}

  tune_student:  # a teacher, after its own arm's trials, and then its students' trials
    foreach: ${grids.tune_student}
    do:
      cmd: python -m stages.train ${item.run}
      deps:
        - tuning/.keys/${item.run}.json
        - data/${item.dataset}/arrays
        - tuning/${item.after}
      outs:
        - tuning/${item.run}

  choose:  # writes each job's key, with its arm's best settings
    cmd: python -m stages.choose
    deps:
      - plan/plan.json
      - tuning
    outs:
      - plan/chosen.json
      - plan/jobs: {persist: true}

  train:  # the arms of `compare`, and its students' teachers
    foreach: ${grids.train}
    do:
      cmd: python -m stages.train ${item.run}
      deps:
        - plan/jobs/${item.run}.json
        - data/${item.dataset}/arrays
      outs:
        - runs/${item.run}

  student:  # the students of `compare`
    foreach: ${grids.student}
    do:
      cmd: python -m stages.train ${item.run}
      deps:
        - plan/jobs/${item.run}.json
        - data/${item.dataset}/arrays
        - runs/${item.teacher}/weights
      outs:
        - runs/${item.run}

  baseline:
    matrix:
      method: [sgd, swa]
      dataset: ${grids.ine.datasets}
      model: ${grids.ine.models}
      seed: ${seeds}
    cmd: python -m stages.train ${item.dataset}/${item.model}/${item.method}/seed${item.seed}
    deps:
      - plan/jobs/${item.dataset}/${item.model}/${item.method}/seed${item.seed}.json
      - data/${item.dataset}/arrays
    outs:
      - runs/${item.dataset}/${item.model}/${item.method}/seed${item.seed}

  sgd_teacher:
    matrix:
      dataset: ${grids.ine.datasets}
      model: ${grids.ine.models}
      seed: ${seeds}
    cmd: python -m stages.train ${item.dataset}/${item.model}/sgd_teacher/seed${item.seed}
    deps:
      - plan/jobs/${item.dataset}/${item.model}/sgd_teacher/seed${item.seed}.json
      - data/${item.dataset}/arrays
    outs:
      - runs/${item.dataset}/${item.model}/sgd_teacher/seed${item.seed}

  ine:
    matrix:
      dataset: ${grids.ine.datasets}
      model: ${grids.ine.models}
      variant: ${ine.variants}
      seed: ${seeds}
    cmd: python -m stages.train ${item.dataset}/${item.model}/ine-${item.variant}/seed${item.seed}
    deps:
      - plan/jobs/${item.dataset}/${item.model}/ine-${item.variant}/seed${item.seed}.json
      - data/${item.dataset}/arrays
      - runs/${item.dataset}/${item.model}/sgd_teacher/seed${item.seed}/weights
    outs:
      - runs/${item.dataset}/${item.model}/ine-${item.variant}/seed${item.seed}

  ine_plus:
    matrix:
      dataset: ${grids.ine.datasets}
      model: ${grids.ine.models}
      variant: ${ine.variants}
      seed: ${seeds}
    cmd: python -m stages.train ${item.dataset}/${item.model}/ine_plus-${item.variant}/seed${item.seed}
    deps:
      - plan/jobs/${item.dataset}/${item.model}/ine_plus-${item.variant}/seed${item.seed}.json
      - data/${item.dataset}/arrays
      - runs/${item.dataset}/${item.model}/swa/seed${item.seed}/weights
    outs:
      - runs/${item.dataset}/${item.model}/ine_plus-${item.variant}/seed${item.seed}

  fge:
    matrix:
      dataset: ${grids.ine.datasets}
      model: ${grids.ine.models}
      seed: ${seeds}
    cmd: python -m stages.train ${item.dataset}/${item.model}/fge/seed${item.seed}
    deps:
      - plan/jobs/${item.dataset}/${item.model}/fge/seed${item.seed}.json
      - data/${item.dataset}/arrays
      - runs/${item.dataset}/${item.model}/sgd_teacher/seed${item.seed}/weights
    outs:
      - runs/${item.dataset}/${item.model}/fge/seed${item.seed}

  ste:
    matrix:
      method: [dense, dropout, ste_dropout, ste_dropconnect]
      dataset: ${grids.ste.datasets}
      model: ${grids.ste.models}
      seed: ${seeds}
    cmd: python -m stages.train ${item.dataset}/${item.model}/${item.method}/seed${item.seed}
    deps:
      - plan/jobs/${item.dataset}/${item.model}/${item.method}/seed${item.seed}.json
      - data/${item.dataset}/arrays
    outs:
      - runs/${item.dataset}/${item.model}/${item.method}/seed${item.seed}

  transfer:
    matrix:
      method: [l2, l2_swa, l2sp, l2sp_teacher]
      dataset: ${grids.transfer.datasets}
      model: ${grids.transfer.models}
      seed: ${seeds}
    cmd: python -m stages.train ${item.dataset}/${item.model}/${item.method}/seed${item.seed}
    deps:
      - plan/jobs/${item.dataset}/${item.model}/${item.method}/seed${item.seed}.json
      - data/${item.dataset}/arrays
    outs:
      - runs/${item.dataset}/${item.model}/${item.method}/seed${item.seed}

  ine_l2sp:
    matrix:
      dataset: ${grids.transfer.datasets}
      model: ${grids.transfer.models}
      variant: ${transfer.variants}
      seed: ${seeds}
    cmd: python -m stages.train ${item.dataset}/${item.model}/ine_l2sp-${item.variant}/seed${item.seed}
    deps:
      - plan/jobs/${item.dataset}/${item.model}/ine_l2sp-${item.variant}/seed${item.seed}.json
      - data/${item.dataset}/arrays
      - runs/${item.dataset}/${item.model}/l2sp_teacher/seed${item.seed}/weights
    outs:
      - runs/${item.dataset}/${item.model}/ine_l2sp-${item.variant}/seed${item.seed}

  teacher:  # only a target: `dvc repro teacher` trains `baseline` and `sgd_teacher`
    matrix:
      dataset: ${grids.ine.datasets}
      model: ${grids.ine.models}
      seed: ${seeds}
    cmd: exit 0
    deps:
      - runs/.expanded
      - runs/${item.dataset}/${item.model}/sgd/seed${item.seed}/weights
      - runs/${item.dataset}/${item.model}/swa/seed${item.seed}/weights
      - runs/${item.dataset}/${item.model}/sgd_teacher/seed${item.seed}/weights

  evaluate:  # keeps each result's answers, and scores only what is new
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
      - reports/runs.csv: {cache: false}
      - reports/tuning.csv: {cache: false}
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
