# Tests: the arms of field-cifar, with the network and the 1,000 images of CIFAR-10 that cifar-cpu has.
# Costs: 25 jobs and 1,500 epochs, and the trials: about half a core-hour before `evaluate`.
#   To save time it skips most arms, of which cifar-cpu has the first four. `skip: []` trains them all.

title: The field on 1,000 images of CIFAR-10
seeds: [1, 2, 3, 4, 5]
second_look: false
margin: 1.0               # points of accuracy, within which two arms are equivalent
trial: false              # true caps epochs and images, to try the wiring
skip: [swa, ine, one_head, ine_plus, ine_plus_plus, fge, swag, soup, split_ensemble, mc_dropout, batch_ensemble]

datasets:
  cifar10: {source: cifar10, validation: 0.02, train_images: 1000}
  cifar100: {source: cifar100}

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
  students:               # each has the last 20 epochs
    - {name: ine, alpha: 0.67, lr: 0.05}
    - {name: one_head, method: ine, heads: 1, label: "INE, one head", alpha: 0.67, lr: 0.05}
    - {name: ine_plus, alpha: 0.67, lr: 0.05}
    - {name: ine_plus_plus, alpha: 0.67, lr: 0.05}
    - {name: fge, alpha: 0.67, lr: 0.05, lr_min: 5e-4, cycle: 2}
    - {name: soup, alpha: 0.67, lr: 0.05}  # its ingredients are fine-tunings, so they need a trained start

tuning:
  trials: 4               # for every arm
  share: 0.5              # of the budget, for each trial

evaluate:
  shift: true
  ood: [cifar100]
