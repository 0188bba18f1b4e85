# The default study: small networks on the bundled Fashion-MNIST sample. It needs no network and no GPU.
# They train on 1,000 images, few enough to fit them, since that is where both papers claim their gains.
# Each arm's rate beat a higher and a lower one on validation images, with its other settings as written.
# `ensemblab check` validates this file, and docs/parameters.md explains every key.

title: INE and STE on 1,000 images
seeds: [1, 2, 3]          # the unit of every mean, interval and verdict
folds: null               # for small data: 5 cross-validates, and trains five times as much
trial: false              # true caps epochs and images, to try the wiring
skip: []                  # methods to leave out, such as [fge, ste_dropconnect]
precision: auto           # auto (16 bits on a recent NVIDIA GPU, else float32), float32, bf16 or fp16
deterministic: false      # true gives equal bits on CUDA too, at some cost in speed

datasets:
  fashion:
    source: fashion-sample  # or fashion-mnist, cifar10, cifar100, svhn, dtd, aircraft, flowers102, cars, imagenet
    validation: 0.1         # share of the training images held out
    train_images: 1000      # of the rest; null trains on all
    split_seed: 0

own_datasets: {}          # NAME: {path: an absolute path to a folder, .csv or .npz, validation: 0.1}

models:
  cnn:
    arch: small-cnn       # or vgg16, preresnet164, wrn28x10, mlp, lenet5, alexnet, timm/NAME, module:function
    epochs: 40            # the budget B of every method, its teacher's epochs included
    lr: 0.316
    momentum: 0.9
    weight_decay: 5e-4
    batch_size: 64
    pad: 0                # pad by this many pixels and crop at random; 0 for none
    flip: true            # mirror half of the images
  lenet:
    arch: small-lenet
    epochs: 50
    lr: 0.01
    momentum: 0.9
    batch_size: 64

ine:                      # INE, INE+ and INE++, with their baselines: SGD, SWA, FGE and the deep ensemble
  datasets: [fashion]
  models: [cnn]
  alpha: 0.7              # the teacher's share of the budget; the paper's is 0.8 to 0.9
  lr: 0.0316
  rates: {swa: 0.562, ine_plus: 0.316}  # for single methods, in place of the model's or the above
  heads: 2                # M
  split: true             # each head reads its own slice of the features
  head_init: random       # random (the paper) or teacher (our extension)
  objective: l2           # l2 (the paper), kl (its released code) or none
  noise: 0.01             # δ, the deviation of the noise on the teacher's outputs
  strength: 1.0           # l2: λ
  reduction: mean         # l2: mean over the classes, or the paper's sum
  temperature: 10.0       # kl: T
  mix: 0.5                # kl: a, the distillation term's share
  scale: 1.0              # kl: s
  variants: {}            # extra rows on the same teachers, such as m1: {heads: 1, label: M = 1}

swa:
  start: auto             # the first epoch to average; auto is the one after half the budget
  lr: 0.112
  keep_at: [0.6, 0.7, 0.8, 0.9]  # values of alpha that need no new SWA run

fge:
  cycle: 2                # epochs; a member is taken in the middle of each cycle
  lr_max: 0.1
  lr_min: 0.005

ste:                      # no regularisation, dropout, STE with dropout, STE with dropconnect
  datasets: [fashion]
  models: [lenet]
  rates: {dense: 0.0316, ste_dropout: 0.0562, ste_dropconnect: 0.0316}
  members: 8              # A
  p: 0.5                  # drop rate inside an STE layer
  dropout: 0.5            # drop rate after each hidden layer
  decay: 3e-4             # the rate is lr / (1 + decay · step)

transfer:                 # L², L² with SWA, L²-SP and INE (L²-SP), from pretrained weights
  datasets: []
  models: []
  alpha: 0.8
  heads: 2
  weight_decay: 1e-4      # L²
  sp_body: 0.01           # L²-SP: pull toward the starting weights
  sp_head: 0.01           # L²-SP: decay of the new classifier

evaluate:                 # scores the finished runs again, and retrains nothing
  shift: false            # true adds corrupted test images, at five severities
  ood: []                 # data sets whose images the models should find unfamiliar

tuning:
  trials: 0               # for each arm of every section, on validation images; 0 takes the settings as written
  share: 1.0              # of the budget, for each trial

overrides: []             # such as {dataset: fashion, model: cnn, lr: 0.05, ine: {heads: 4}}
