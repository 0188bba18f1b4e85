# The ste preset, cut to LeNet-5 on CIFAR-10: two arms, 3 seeds, and 24 of 256 epochs.

title: Stochastically trained ensemble layers
seeds: [1, 2, 3]
trial: false              # true caps epochs and images, to try the wiring
skip: [dense, ste_dropconnect]
precision: auto           # auto, float32 or bf16
deterministic: false

datasets: {}
own_datasets:
  cifar10:
    path: /path/to/cifar10.npz
    validation: 0.1

models:
  lenet5:
    arch: lenet5
    epochs: 24
    lr: 0.01
    momentum: 0.9
    batch_size: 128

ste:
  datasets:
  - cifar10
  models: [lenet5]
  members: 8              # A
  p: 0.5                  # drop rate inside an STE layer
  dropout: 0.5            # drop rate after each hidden layer
  decay: 3e-4             # the rate is lr / (1 + decay · step); ours for mlp and alexnet
  nesterov: true
  restore_best: true      # test the epoch with the lowest validation loss

ine: {datasets: [], models: []}
transfer: {datasets: [], models: []}

overrides: []
