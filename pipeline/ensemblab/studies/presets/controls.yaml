# Tests: ensemblab itself, offline. Two effects that the literature is sure of must come out `better`: weight averaging
#   on the clean labels, and dropout on the noisy ones. Plain training with other seeds must not.
# Costs: 64 jobs and 1,280 epochs on 4,000 images: a few minutes on 2 cores.

title: Controls
seeds: [21, 22, 23, 24, 25, 26, 27, 28]
trial: false              # true caps epochs and images, to try the wiring
skip: [deep_ensemble]

datasets:
  clean: {source: fashion-sample, validation: 0.2, label: Clean labels}
  noisy: {source: fashion-sample, validation: 0.2, label_noise: 0.4, label: 40% of the labels randomised}

models:
  mlp:                    # without augmentation or weight decay, so that it overfits
    arch: mlp
    args: {width: 256}
    epochs: 10
    lr: 0.03
    schedule: constant
    momentum: 0.9
    weight_decay: 0.0
    batch_size: 32
    pad: 0
    flip: false

compare:
  datasets: [clean, noisy]
  models: [mlp]
  arms:
    plain: {}
    ema: {window: 0.25, label: Weight averaging}
    dropout: {dropout: 0.5, restore_best: false}
    again: {method: plain, seed_offset: 1000, label: "Plain training, other seeds"}

overrides:
  - {dataset: noisy, epochs: 30, batch_size: 128}

tuning:
  trials: 0               # the settings were fixed on validation images, with other seeds
  share: 1.0
