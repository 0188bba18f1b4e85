# Tests: every method that suits WRN-28-10, on CIFAR-100, at one budget and with as many trials each.
#   The figures of google/uncertainty-baselines stand beside ours, with their unequal budgets marked.
# Costs: 90 jobs and 12,800 epochs on 50,000 images, and the trials: some GPU-days.
#   `ensemblab check --time` estimates it for this machine. It has not been run at full size.

title: The field on CIFAR-100
seeds: [1, 2, 3, 4, 5]
trial: false              # true caps epochs and images, to try the wiring
skip: []

datasets:
  cifar100: {source: cifar100, validation: 0}
  cifar10: {source: cifar10}
  svhn: {source: svhn}

models:
  wrn28x10:
    arch: wrn28x10
    epochs: 200
    lr: 0.1
    momentum: 0.9
    weight_decay: 5e-4
    batch_size: 128
    pad: 4
    flip: true

compare:
  datasets: [cifar100]
  models: [wrn28x10]
  arms:                   # each has the whole budget
    plain: {}
    swa: {swa_lr: 0.05}
    ema: {}
    swag: {swa_lr: 0.05}
    snapshot: {}
    split_ensemble: {}
    mc_dropout: {}
    batch_ensemble: {}
    mimo: {}
    packed: {}
  students:               # each has the last fifth of it, after its teacher
    - {name: ine, alpha: 0.8, lr: 0.01}
    - {name: one_head, method: ine, heads: 1, label: "INE, M = 1", alpha: 0.8, lr: 0.01}
    - {name: ine_plus, alpha: 0.8, lr: 0.01}
    - {name: ine_plus_plus, alpha: 0.8, lr: 0.01}
    - {name: fge, alpha: 0.8, lr: 0.05, lr_min: 5e-4, cycle: 2}
    - {name: soup, alpha: 0.8, lr: 0.01}  # its ingredients are fine-tunings, so they need a trained start

tuning:
  trials: 8               # for every arm
  share: 0.25             # of the budget, for each trial

evaluate:
  shift: true
  ood: [cifar10, svhn]
