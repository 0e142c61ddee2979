description: A continuous-convolution U-Net on 40 of SemanticKITTI's scans, so not comparable with papers
model:
  class_path: PCCNSegmentation
data:
  class_path: SemanticKITTI
  features: [remission, height, range]
  max_train_samples: 40  # of a full copy, a seeded sample
  max_test_samples: 40
  val_fraction: 0  # the settings were chosen on sequences 05 and 07, which now train too
  batch_size: 2
  batch_points: 32768
  yaw: 180
  mirror: y
  scale: 0.1
  stretch: 0.1
  balance: 0.5
  class_weights: inverse_sqrt
task:
  optimizer:
    class_path: torch.optim.Muon
    lr: 0.008
    weight_decay: 0.1
    momentum: 0.9
    adjust_lr_fn: match_rms_adamw
trainer:
  max_epochs: 24
  gradient_clip_val: 1.0
twin:
  n_components: 1024
