seed_everything: 1
version: 1
description: A U-Net of continuous convolutions on your own labelled scans (--data.root)
predictors:
- network
- ntk
- nngp
pretrained: null
freeze_body: false
model:
  class_path: PCCNSegmentation
  width: 4
  voxels:
  - 1.0
  - 2.0
  k: 4
  kernel_width: 8
  separable: false
  norm: plain-layer
  dropout: 0.0
  descriptors: true
  prior:
    parameterization: standard
    w_std: 1.4142135623730951
    b_std: 0.1
data:
  class_path: LabelledScans
  label_field: null
  label_suffix: null
  class_map: null
  ignore:
  - -1
  features:
  - intensity
  split_lists: null
  test_fraction: 0.2
  up: z
  columns: null
  floats_per_point: null
  cache_dir: cache
  balance: 0.5
  class_weights: inverse_sqrt
  batch_size: 2
  batch_points: 60
  crops_per_scan: null
  crop: compact
  subset: sample
  max_points: null
  scale: 0.1
  stretch: 0.0
  mirror: y
  yaw: 180.0
  jitter: 0.0
  root: data/scans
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
  loss: null
  optimizer:
    class_path: torch.optim.Muon
    init_args:
      lr: 0.008
      weight_decay: 0.1
      momentum: 0.9
      nesterov: true
      ns_coefficients:
      - 3.4445
      - -4.775
      - 2.0315
      eps: 1.0e-07
      ns_steps: 5
      adjust_lr_fn: match_rms_adamw
  schedule: cosine
  schedule_interval: epoch
  warmup: 0.05
  compile: false
twin:
  ridge: null
  max_train_samples: 36
  max_test_samples: 8
  max_points: 128
  rank: 32
  assume_wide: false
  store: null
  solver: auto
  tolerance: 1.0e-06
  landmarks: 4096
  network:
    model:
      voxels:
      - 1
      - 4
      k: 8
    data:
      batch_size: 4
      yaw: 0
      mirror: ''
      scale: 0
      class_weights: null
    trainer:
      max_epochs: 20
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
  max_steps: 4000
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
  gradient_clip_val: 1.0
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
