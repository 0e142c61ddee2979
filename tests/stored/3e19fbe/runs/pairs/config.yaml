seed_everything: 0
version: 1
description: The operator network on your own .pt, .npz, .mat or .h5 file (--data.path)
predictors:
- network
- ntk
- nngp
pretrained: null
freeze_body: false
model:
  class_path: OperatorNetwork
  width: 4
  depth: 1
  basis: cosine
  modes: 3
  mixing: axial
  out_basis: null
  out_modes: null
  out_mixing: null
  decoder: true
  coordinates: null
  degree: 1
  smoothness: 0.0
  kernel_width: 32
  parameterization: standard
  w_std: 0.5
  b_std: 0.1
data:
  class_path: FunctionPairs
  path: data/pairs.npz
  test_path: null
  inputs: null
  targets: null
  trajectories: null
  parameters: null
  points: null
  queries: null
  mask: null
  weights: null
  counts: null
  query_mask: null
  query_weights: null
  times: null
  domain: null
  out_domain: null
  spacing: null
  equal_weights: false
  stride: 1
  max_points: null
  frames:
  - null
  - null
  time_stride: 1
  history: 1
  rollout: 1
  window_stride: 1
  frame_interval: null
  test_fraction: 0.2
  memory_gb: 2.0
  root: null
  view: null
  batch_size: 4
  val_fraction: 0.1
  max_train_samples: null
  max_test_samples: null
  seed: 0
  transform: null
  train_transform: null
  num_workers: 0
task:
  class_path: OperatorRegression
  increments: true
  loss: null
  optimizer:
    class_path: torch.optim.AdamW
    init_args:
      lr: 0.02
      betas:
      - 0.9
      - 0.95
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
  max_train_samples: 1000
  max_test_samples: 1000
  max_points: null
  rank: null
  assume_wide: false
  store: null
  solver: auto
  tolerance: 1.0e-06
  landmarks: 4096
  network:
    model:
      class_path: BasisAfterFunctional
      smoothness: 1
    task:
      optimizer:
        lr: 0.01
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
  max_steps: -1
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
