seed_everything: 0
version: 1
description: Continuous convolutions on your own point files, one subfolder a class
  (--data.root)
predictors:
- network
- ntk
- nngp
pretrained: null
freeze_body: false
model:
  class_path: PCCN
  width: 4
  points:
  - 8
  blocks:
  - 0
  k: 4
  kernel_width: 8
  separable: false
  norm: batch
  pooling: max-mean
  pooled_levels: 1
  dropout: 0.3
  normalize: true
  prior:
    parameterization: standard
    w_std: 1.4142135623730951
    b_std: 0.1
data:
  class_path: CloudFolder
  features: []
  up: z
  test_fraction: 0.2
  stored_points: 2048
  columns: null
  floats_per_point: null
  cache_dir: cache
  max_points: 16
  resample: true
  voxels: 8
  class_weights: null
  batch_size: 4
  scale: 0.0
  stretch: 0.1
  mirror: ''
  yaw: 0.0
  jitter: 0.0
  root: data/clouds
  view: null
  val_fraction: 0.1
  max_train_samples: null
  max_test_samples: null
  seed: 0
  transform: null
  train_transform: null
  num_workers: 0
task:
  class_path: null
  loss:
    class_path: torch.nn.CrossEntropyLoss
    init_args:
      weight: null
      size_average: null
      ignore_index: -100
      reduce: null
      reduction: mean
      label_smoothing: 0.1
  optimizer:
    class_path: torch.optim.AdamW
    init_args:
      lr: 0.006
      betas:
      - 0.9
      - 0.999
      eps: 1.0e-08
      weight_decay: 0.1
      amsgrad: false
      maximize: false
      foreach: null
      capturable: false
      differentiable: false
      fused: true
  schedule: cosine
  schedule_interval: epoch
  warmup: 0.05
  compile: false
twin:
  ridge: null
  max_train_samples: 300
  max_test_samples: 200
  max_points: 64
  rank: 16
  assume_wide: false
  store: null
  solver: auto
  tolerance: 1.0e-06
  landmarks: 4096
  network:
    model:
      norm: plain-layer
      pooling: mean
      dropout: 0
      points:
      - 16
      - 4
      blocks:
      - 0
      - 0
      k: 8
      pooled_levels: 1
    data:
      stretch: 0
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
  callbacks: null
  fast_dev_run: false
  max_epochs: 3
  min_epochs: null
  max_steps: 10000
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
optimizer: null
lr_scheduler: null
ckpt_path: null
weights_only: true
