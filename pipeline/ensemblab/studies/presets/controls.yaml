# Tests: ensemblab itself, offline. Two effects that the literature is sure of must come out `better`: weight averaging
#   on the clean labels, and dropout on the noisy ones. Plain training with other seeds must not.
# Costs: 40 jobs and 1,000 epochs on 4,000 images: a few minutes on 2 cores.

title: Controls
seeds: [11, 12, 13, 14, 15]
trial: false              # true caps epochs and images, to try the wiring
skip: [deep_ensemble]

datasets:
  clean: {source: fashion-sample, validation: 0.2, label: Clean labels}
  noisy: {source: fashion-sample, validation: 0.2, label_noise: 0.4, label: 40% of the labels randomised}

models:
  mlp:                    # without augmentation or weight decay, so that it overfits
    arch: mlp
    args: {width: 256}
    epochs: 20
    lr: 0.1
    schedule: constant
    momentum: 0.9
    weight_decay: 0.0
    batch_size: 128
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
  - {dataset: noisy, lr: 0.03, epochs: 30}

tuning:
  trials: 0               # the settings were fixed on validation images, with the seeds 1 to 3
  share: 1.0
