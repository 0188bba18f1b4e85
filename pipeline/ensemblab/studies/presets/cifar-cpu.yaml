# Tests: INE against its baselines, with a network that fits its 1,000 images of CIFAR-10. It is no paper's table.
#   The variants ask what the released code's loss changes, and whether one head does as well as two.
# Costs: 90 jobs and 2,800 epochs, and the trials: about a core-hour.

title: In-Network Ensemble on 1,000 images of CIFAR-10
seeds: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
second_look: false
margin: 1.0               # points of accuracy, within which two arms are equivalent
trial: false              # true caps epochs and images, to try the wiring
skip: [fge, ine_plus_plus]
tuning: {trials: 6, share: 1.0}  # trials for each arm, and their share of the budget

datasets:
  cifar10: {source: cifar10, validation: 0.02, train_images: 1000}
own_datasets: {}

models:
  cnn:
    arch: small-cnn
    args: {width: 16}
    epochs: 60
    lr: 0.1
    momentum: 0.9
    weight_decay: 5e-4
    batch_size: 64
    pad: 0                # with random crops it would need several times the epochs to fit its images
    flip: true

ine:
  datasets: [cifar10]
  models: [cnn]
  alpha: 0.67             # the teacher's share of the budget. The paper's 0.8 would leave the new heads 12 epochs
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
    m1: {heads: 1, label: one head}
    kl: {objective: kl, label: released code's loss}

swa:
  start: auto             # the first epoch to average
  lr: 0.02
  keep_at: []             # further values of alpha that need no new SWA run
  evaluate_every: 10

ste: {datasets: [], models: []}
transfer: {datasets: [], models: []}

overrides: []
