# Tests: STE against dropout on all of CIFAR-10, with a network that overfits within a laptop's budget.
# Costs: 9 jobs and 270 epochs on 45,000 images, and the trials: about 2 core-hours.

title: STE against dropout on CIFAR-10, on a CPU
seeds: [1, 2, 3]
trial: false              # true caps epochs and images, to try the wiring
skip: [ste_dropconnect]   # it would nearly double the time

datasets:
  cifar10: {source: cifar10, validation: 0.1}

models:
  lenet:                  # without augmentation or weight decay, as in the paper
    arch: small-lenet
    epochs: 30
    lr: 0.02
    momentum: 0.9
    batch_size: 128

ste:
  datasets: [cifar10]
  models: [lenet]
  members: 8              # A
  p: 0.5                  # drop rate inside an STE layer
  dropout: 0.5            # drop rate after each hidden layer
  decay: 3e-4             # the rate is lr / (1 + decay · step)
  nesterov: true
  restore_best: true      # test the epoch with the lowest validation loss

tuning:
  trials: 6               # for every arm: its rate, `dropout` and `p`
  share: 0.5              # of the budget, for each trial
