seed_everything: 0
version: 1
description: A continuous MLP on your own CSV, TSV or xlsx file (--data.path), at
  its best epoch on validation
predictors:
- network
- ntk
- nngp
pretrained: null
freeze_body: false
model:
  class_path: ContinuousMLP
  width: 4
  depth: 1
  weight: affine
  activation: relu
  parameterization: standard
  w_std: 1.4142135623730951
  b_std: 0.1
data:
  class_path: Table
  path: data/prices.csv
  target: null
  task: null
  test_fraction: 0.2
  ignore: null
  categorical: null
  drop_incomplete: false
  header: null
  separator: null
  decimal: null
  sheet: null
  encoding: utf-8
  root: null
  view: null
  batch_size: 8
  val_fraction: 0.1
  max_train_samples: null
  max_test_samples: null
  seed: 0
  transform: null
  train_transform: null
  num_workers: 0
task:
  class_path: null
  loss: null
  optimizer:
    class_path: torch.optim.AdamW
    init_args:
      lr: 0.003
      betas:
      - 0.9
      - 0.999
      eps: 1.0e-08
      weight_decay: 0.05
      amsgrad: false
      maximize: false
      foreach: null
      capturable: false
      differentiable: false
      fused: null
  schedule: cosine
  schedule_interval: epoch
  warmup: 0.05
  compile: false
twin:
  ridge: null
  max_train_samples: 8000
  max_test_samples: 8000
  max_points: null
  rank: null
  assume_wide: false
  store: null
  solver: auto
  tolerance: 1.0e-06
  landmarks: 4096
  network: null
checkpoints:
  every_seconds: 60.0
  every_steps: null
trainer:
  accelerator: auto
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: null
  callbacks:
  - class_path: zoo.KeepBest
  fast_dev_run: false
  max_epochs: 3
  min_epochs: null
  max_steps: 30000
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
