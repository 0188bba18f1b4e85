# Reproduces: the INE paper's Tables 3 and 4 and Figs. 2 and 4, with its released code's recipe.
#   Every row is trained here at the same budget, and M = 1 is added as a control.
# Costs: 240 jobs and 30,550 epochs on 50,000 images. At the step times of docs/speed.md, that is about 33 hours
#   of one H200. Tuning, with `init --trials 7`, adds 9,040 epochs and 9 hours. It has not been run at full size.

title: In-Network Ensemble on CIFAR
seeds: [1, 2, 3, 4, 5]
trial: false              # true caps epochs and images, to try the wiring
skip: []
precision: auto           # auto, float32, bf16 or fp16
deterministic: false
tuning: {trials: 0, share: 0.25}  # trials for each arm, and their share of the budget

datasets:                 # the paper trains on all 50,000 images, so only tuning's trials hold any out
  cifar100: {source: cifar100, validation: 0, test_curves: true}  # as in the paper, the curves follow the test set
  cifar10: {source: cifar10, validation: 0, test_curves: true}
own_datasets: {}

models:
  vgg16:
    arch: vgg16
    epochs: 300
    lr: 0.05
    momentum: 0.9
    weight_decay: 5e-4
    batch_size: 128
    pad: 4
    flip: true
  preresnet164:
    arch: preresnet164
    epochs: 225
    lr: 0.1
    momentum: 0.9
    weight_decay: 3e-4
    batch_size: 128
    pad: 4
    flip: true
  wrn28x10:
    arch: wrn28x10
    epochs: 300
    lr: 0.1
    momentum: 0.9
    weight_decay: 5e-4
    batch_size: 128
    pad: 4
    flip: true

ine:
  datasets: [cifar100, cifar10]
  models: [vgg16, preresnet164, wrn28x10]
  alpha: 0.8              # the teacher's share of the budget
  lr: 0.01
  heads: 2                # M
  split: true
  head_init: random
  objective: kl           # the released code's loss; the paper's Eq. 5 is l2
  noise: 0.01             # δ
  temperature: 10.0       # kl: T
  mix: 0.5                # kl: a
  scale: 1.0              # kl: s
  strength: 1.0           # l2: λ
  reduction: mean         # l2: mean or sum over the classes
  variants:
    m1: {heads: 1, label: M = 1}

swa:
  start: 161              # the first epoch to average
  lr: 0.01
  keep_at: [0.6, 0.7, 0.8, 0.9]  # values of alpha that need no new SWA run

fge:
  cycle: 4
  lr_max: 0.05
  lr_min: 5e-4

ste: {datasets: [], models: []}
transfer: {datasets: [], models: []}

overrides:
  - model: vgg16
    ine: {lr: 0.005}
    fge: {cycle: 2, lr_max: 0.01}
  - model: preresnet164   # INE starts after epoch 200, and the released code does not split 256 features
    ine: {alpha: 0.889, split: false}
    swa: {start: 126}
  - model: wrn28x10
    swa: {lr: 0.05}
  - dataset: cifar100     # the released code sets s = 0.01 / δ
    model: preresnet164
    ine: {noise: 0.001, scale: 10.0}
    swa: {lr: 0.05}
  - dataset: cifar100
    model: wrn28x10
    ine: {noise: 0.001, scale: 10.0}
