description: A continuous-convolution U-Net on 40 of SemanticKITTI's scans, so not comparable with papers
model:
  class_path: PCCNSegmentation
  voxels: [0.2, 0.4, 0.8, 1.6, 3.2]
  radius: 2
  point_head: true
  radial: true
data:
  class_path: SemanticKITTI
  features: [remission, height, range]
  standardise: true
  max_train_samples: 40  # of a full copy, a seeded sample
  max_test_samples: 40
  val_fraction: 0
  batch_size: 4
  batch_points: 40000
  crops_per_scan: 24
  balance: 0.5
  yaw: 180
  mirror: y
  scale: 0.1
  mix: 0.5
  paste: 6
  drop_beams: 0.2
  drop_remission: 0.1
  miscalibrate: 0.5
  class_weights: inverse_sqrt
task:
  class_path: Segmentation
  lovasz: 1
  optimizer:
    class_path: torch.optim.Muon
    lr: 0.006
    weight_decay: 0.1
    momentum: 0.9
    adjust_lr_fn: match_rms_adamw
trainer:
  max_epochs: 25
  gradient_clip_val: 1.0
twin:
  n_components: 512
