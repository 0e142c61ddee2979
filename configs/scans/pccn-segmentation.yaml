description: A U-Net of continuous convolutions on your own labelled scans (--data.root)
model:
  class_path: PCCNSegmentation
  voxels: [0.25, 0.6, 1.5, 4]  # streets in metres; for rooms try [0.05, 0.12, 0.3, 0.8]
data:
  class_path: LabelledScans
  batch_size: 2
  batch_points: 32768
  yaw: 180
  mirror: y
  scale: 0.1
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
  max_epochs: 50
  max_steps: 4000
  gradient_clip_val: 1.0
twin:
  n_components: 1024
