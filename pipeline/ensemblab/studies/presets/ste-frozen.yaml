# Tests: the STE paper's four arms, as heads on the frozen features of photos. With --data, the photos are yours.
# Costs: 80 jobs and 3,200 epochs, and the trials: about a quarter of a core-hour for 5,000 photos.

title: STE layers on frozen features
seeds: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20]
second_look: false
margin: 1.0               # points of accuracy, within which two arms are equivalent
trial: false              # true caps epochs and images, to try the wiring
skip: []

datasets:
  dtd: {source: dtd, size: 128}

models:
  head:
    arch: timm/convnext_tiny.fb_in22k
    resize: 128
    frozen: true
    hidden: [256]
    epochs: 40
    lr: 0.03
    momentum: 0.9
    batch_size: 128

ste:
  datasets: [dtd]
  models: [head]
  members: 8              # A
  p: 0.5                  # drop rate inside an STE layer
  dropout: 0.5            # drop rate after the hidden layer
  decay: 3e-4             # the rate is lr / (1 + decay · step)
  nesterov: true
  restore_best: true      # test the epoch with the lowest validation loss

tuning:
  trials: 8               # for every arm: its rate, `dropout` and `p`
  share: 1.0              # of the budget, for each trial
