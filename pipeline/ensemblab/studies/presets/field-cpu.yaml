# Tests: the arms of field-cifar on all of CIFAR-10, with a network small enough for a laptop.
# Costs: 54 jobs and 396 epochs on 45,000 images, and the trials: a few core-hours.
#   `ensemblab check --time` estimates it for this machine.

title: The field on CIFAR-10, on a CPU
seeds: [1, 2, 3]
trial: false              # true caps epochs and images, to try the wiring
skip: []

datasets:
  cifar10: {source: cifar10, validation: 0.1}
  cifar100: {source: cifar100}

models:
  cnn:
    arch: small-cnn
    args: {width: 8}
    epochs: 10
    lr: 0.1
    momentum: 0.9
    weight_decay: 5e-4
    batch_size: 128
    pad: 4
    flip: true

compare:
  datasets: [cifar10]
  models: [cnn]
  arms:                   # each has the whole budget
    plain: {}
    swa: {swa_lr: 0.02}
    ema: {}
    swag: {swa_lr: 0.02, samples: 10}  # each costs a BatchNorm pass, and one over every test image
    snapshot: {}
    split_ensemble: {}
    mc_dropout: {}
    batch_ensemble: {}
    mimo: {}
    packed: {}
  students:               # each has the last three epochs, which FGE needs for two members
    - {name: ine, alpha: 0.7, lr: 0.05}
    - {name: one_head, method: ine, heads: 1, label: "INE, M = 1", alpha: 0.7, lr: 0.05}
    - {name: ine_plus, alpha: 0.7, lr: 0.05}
    - {name: ine_plus_plus, alpha: 0.7, lr: 0.05}
    - {name: fge, alpha: 0.7, lr: 0.05, lr_min: 5e-4, cycle: 2}
    - {name: soup, alpha: 0.7, lr: 0.05}  # its ingredients are fine-tunings, so they need a trained start

tuning:
  trials: 4               # for every arm
  share: 0.4              # of the budget, for each trial

evaluate:
  shift: true
  ood: [cifar100]
