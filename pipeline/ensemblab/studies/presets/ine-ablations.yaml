# Reproduces: the INE paper's Fig. 3 (M = 1 to 32) and its run without distillation, with VGG-16 on CIFAR-100.
#   It also tests what the paper does not: Eq. 5 against the released code's loss, and the noise δ.
# Costs: 135 jobs and 11,400 epochs on 50,000 images. At the step times of docs/speed.md, that is about 3 hours
#   of one H200. Tuning, with `init --trials 7`, adds 3,705 epochs and 1 hour. It has not been run at full size.
#
# Variants share their teachers, so α is swept instead. A sweep ranks on validation images:
#   ensemblab sweep datasets.cifar100.validation=0.1 ine.alpha=0.6,0.7,0.8,0.9
# Empty `ine.variants` first, unless you want each of them at each α.

title: In-Network Ensemble ablations
seeds: [1, 2, 3, 4, 5]
trial: false              # true caps epochs and images, to try the wiring
skip: [fge, ine_plus_plus]
precision: auto           # auto, float32, bf16 or fp16
deterministic: false
tuning: {trials: 0, share: 0.25}  # trials for each arm, and their share of the budget

datasets:
  cifar100: {source: cifar100, validation: 0, test_curves: true}  # as in the paper, the curves follow the test set
own_datasets: {}

models:
  vgg16:
    arch: vgg16
    epochs: 300
    lr: 0.05
    momentum: 0.9
    weight_decay: 5e-4
    batch_size: 128
    pad: 4
    flip: true

ine:
  datasets: [cifar100]
  models: [vgg16]
  alpha: 0.8              # the teacher's share of the budget
  lr: 0.005
  heads: 2                # M
  split: true
  head_init: random
  objective: kl           # the released code's loss; the paper's Eq. 5 is l2
  noise: 0.01             # δ
  temperature: 10.0       # kl: T
  mix: 0.5                # kl: a
  scale: 1.0              # kl: s
  strength: 1.0           # l2: λ
  reduction: mean         # l2: mean or sum over the classes
  variants:
    m1: {heads: 1, label: M = 1}
    m4: {heads: 4, label: M = 4}
    m8: {heads: 8, label: M = 8}
    m16: {heads: 16, label: M = 16}
    m32: {heads: 32, label: M = 32}
    no_distillation: {objective: none, label: no distillation}
    eq5: {objective: l2, reduction: sum, lr: 5e-4, label: Eq. 5}  # the rate is ours: the sum is fragile
    eq5_mean: {objective: l2, reduction: mean, label: Eq. 5 over the class count}
    noise0: {noise: 0.0, label: δ = 0}
    noise_small: {noise: 0.001, label: δ = 0.001}
    noise_large: {noise: 0.1, label: δ = 0.1}

swa:
  start: 161              # the first epoch to average
  lr: 0.01
  keep_at: [0.6, 0.7, 0.8, 0.9]  # values of alpha that need no new SWA run

ste: {datasets: [], models: []}
transfer: {datasets: [], models: []}

overrides: []
