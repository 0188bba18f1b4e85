# Reproduces: the STE paper's Tables 1 to 4 and Fig. 2: three data sets, three networks, four arms.
#   Settings marked "ours" could not be read from our copy of the paper, and are untuned.
# Costs: 180 jobs and 32,040 epochs, of which AlexNet's 9,000 at 224 pixels take most of the time.
#   At the step time of docs/speed.md, LeNet-5's take about 1.5 hours of one H200; AlexNet's step has not been timed.
#   Tuning, with `init --trials 7`, adds 11,256 epochs. It has not been run at full size.

title: Stochastically trained ensemble layers
seeds: [1, 2, 3, 4, 5]
trial: false              # true caps epochs and images, to try the wiring
skip: []
precision: auto           # auto, float32, bf16 or fp16
deterministic: false
tuning: {trials: 0, share: 0.25}  # trials for each arm, and their share of the budget

datasets:
  cifar10: {source: cifar10, validation: 0.1}
  cifar100: {source: cifar100, validation: 0.1}
  svhn: {source: svhn, validation: 0.1}
own_datasets: {}

models:
  mlp:
    arch: mlp
    epochs: 128
    lr: 0.01              # ours
    momentum: 0.9
    batch_size: 128
  lenet5:
    arch: lenet5
    epochs: 256
    lr: 0.01
    momentum: 0.9
    batch_size: 128
  alexnet:
    arch: alexnet
    epochs: 150
    lr: 0.01              # ours
    momentum: 0.9
    batch_size: 128

ste:
  datasets: [cifar10, cifar100, svhn]
  models: [mlp, lenet5, alexnet]
  members: 8              # A
  p: 0.5                  # drop rate inside an STE layer
  dropout: 0.5            # drop rate after each hidden layer
  decay: 3e-4             # the rate is lr / (1 + decay · step); ours for mlp and alexnet
  nesterov: true
  restore_best: true      # test the epoch with the lowest validation loss

ine: {datasets: [], models: []}
transfer: {datasets: [], models: []}

overrides:
  - model: alexnet
    ste: {members: 4}     # ours: the paper's is below 8
