# Reproduces: the INE paper's Table 5 and Fig. 5. The paper gives no recipe: this one is from the same
#   authors' DELTA (9,000 steps of 64 images), and the choice of teacher is ours.
# Costs: 240 jobs of up to 9,000 steps, about 1.5 million in all. At ResNet-50's step time in docs/speed.md
#   that would be 6 hours of one H200, and these two are larger. Tuning, with `init --trials 7`, adds 30%.
#   It has not been run at full size, nor with these two backbones' published weights.
# Stanford Cars has no download: `dvc repro` says which files to put where.

title: In-Network Ensemble in transfer learning
seeds: [1, 2, 3, 4, 5]
trial: false              # true caps epochs and images, to try the wiring
skip: []
precision: auto           # auto, float32, bf16 or fp16
deterministic: false
tuning: {trials: 0, share: 0.25}  # trials for each arm, and their share of the budget

datasets:                 # training uses the `train` split alone; the first three have a `val` split of their own
  dtd: {source: dtd, size: 320, validation: 0}
  aircraft: {source: aircraft, size: 320, validation: 0}
  flowers102: {source: flowers102, size: 320, validation: 0}
  cars: {source: cars, size: 320, validation: 0, test_curves: true}  # its curves follow the test set
own_datasets: {}

models:
  resnet101:
    arch: timm/resnet101.tv_in1k
    label: ResNet-101
    resize: 256
    crop: 224
    pad: 0
    flip: true
    lr: 0.01
    momentum: 0.9
    batch_size: 64
  inception_v3:
    arch: timm/inception_v3.tv_in1k
    label: Inception-v3
    resize: 320
    crop: 299
    pad: 0
    flip: true
    lr: 0.01
    momentum: 0.9
    batch_size: 64

transfer:
  datasets: [dtd, aircraft, flowers102, cars]
  models: [resnet101, inception_v3]
  alpha: 0.8              # the share of the budget that INE's teacher takes
  weight_decay: 1e-4      # L²
  sp_body: 0.01           # L²-SP: pull toward the starting weights
  sp_head: 0.01           # L²-SP: decay of the new classifier
  heads: 2                # M
  head_init: random
  objective: l2
  reduction: mean
  noise: 0.01             # δ
  strength: 1.0           # λ
  variants:
    m8: {heads: 8, label: M = 8}  # for Fig. 5

ine: {datasets: [], models: []}
ste: {datasets: [], models: []}

overrides:                # the whole epochs nearest to 9,000 steps
  - {dataset: dtd, epochs: 300}
  - {dataset: aircraft, epochs: 170}
  - {dataset: flowers102, epochs: 562}
  - {dataset: cars, epochs: 70}
