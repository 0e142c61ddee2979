description: A finer and wider U-Net on all of SemanticKITTI, for a GPU (not yet run)
model:
  class_path: PCCNSegmentation
  width: 64
  voxels: [0.1, 0.25, 0.6, 1.5, 4]
  k: 16
  kernel_width: 16
  radius: 2
  point_head: true
  radial: true
data:
  class_path: SemanticKITTI
  features: [remission, height, range]
  standardise: true
  batch_size: 4
  batch_points: 262144
  crops_per_scan: 1
  yaw: 180
  mirror: y
  scale: 0.1
  stretch: 0.1
  mix: 0.8
  paste: 8
  drop_beams: 0.3
  drop_remission: 0.15
  miscalibrate: 1
  balance: 0.5
  class_weights: inverse_sqrt
  num_workers: 8
task:
  class_path: Segmentation
  lovasz: 1
  optimizer:
    class_path: torch.optim.Muon
    lr: 0.002
    weight_decay: 0.05
    momentum: 0.9
    adjust_lr_fn: match_rms_adamw
trainer:
  accelerator: gpu
  max_epochs: 30
  gradient_clip_val: 1.0
