# Tests: INE against its baselines on all of CIFAR-10, with a network small enough for a laptop.
#   It is no paper's table. The variants ask what the heads, the distillation and its form each add.
# Costs: 42 jobs and 450 epochs on 45,000 images. `ensemblab check --time` estimates it for this machine.

title: In-Network Ensemble on CIFAR-10, on a CPU
seeds: [1, 2, 3]
trial: false              # true caps epochs and images, to try the wiring
skip: []
precision: auto           # auto, float32, bf16 or fp16
deterministic: false
tuning: {trials: 0, share: 0.5}  # trials for each arm, and their share of the budget

datasets:
  cifar10: {source: cifar10, validation: 0.1}
own_datasets: {}

models:
  cnn:
    arch: small-cnn
    args: {width: 16}
    epochs: 30
    lr: 0.1
    momentum: 0.9
    weight_decay: 5e-4
    batch_size: 128
    pad: 4
    flip: true

ine:
  datasets: [cifar10]
  models: [cnn]
  alpha: 0.8              # the teacher's share of the budget
  lr: 0.05
  heads: 2                # M
  split: true
  head_init: random
  objective: l2           # the paper's Eq. 5
  noise: 0.01             # δ
  temperature: 10.0       # kl: T
  mix: 0.5                # kl: a
  scale: 1.0              # kl: s
  strength: 1.0           # l2: λ
  reduction: mean         # l2: mean or sum over the classes
  variants:
    m1: {heads: 1, label: M = 1}
    no_distillation: {objective: none, label: no distillation}
    kl: {objective: kl, label: released code's loss}
    teacher_init: {head_init: teacher, label: heads from the teacher}

swa:
  start: auto             # the first epoch to average
  lr: 0.02
  keep_at: [0.6, 0.7, 0.8, 0.9]  # values of alpha that need no new SWA run

fge:
  cycle: 2
  lr_max: 0.05
  lr_min: 5e-4

ste: {datasets: [], models: []}
transfer: {datasets: [], models: []}

overrides: []
