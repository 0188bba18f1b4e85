# Tests: the STE paper's four arms, on a dense network that overfits its 1,000 images of Fashion-MNIST.
# Costs: 40 jobs and 4,000 epochs, and the trials: about a third of a core-hour.

title: STE layers on 1,000 images of Fashion-MNIST
seeds: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
second_look: false
margin: 1.0               # points of accuracy, within which two arms are equivalent
trial: false              # true caps epochs and images, to try the wiring
skip: []

datasets:
  fashion: {source: fashion-mnist, validation: 0.05, train_images: 1000}

models:
  mlp:                    # without augmentation or weight decay, as in the paper
    arch: mlp
    args: {width: 256}
    epochs: 100
    lr: 0.05
    momentum: 0.9
    batch_size: 128

ste:
  datasets: [fashion]
  models: [mlp]
  members: 8              # A
  p: 0.5                  # drop rate inside an STE layer
  dropout: 0.5            # drop rate after each hidden layer
  decay: 3e-4             # the rate is lr / (1 + decay · step)
  nesterov: true
  restore_best: true      # test the epoch with the lowest validation loss

tuning:
  trials: 8               # for every arm: its rate, `dropout` and `p`
  share: 1.0              # of the budget, for each trial
