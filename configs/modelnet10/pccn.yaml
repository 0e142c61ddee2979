description: Continuous convolutions on ModelNet10 in any pose
model:
  class_path: PCCN
  width: 48
  points: [128, 48, 16]
  blocks: [0, 0, 1]
  k: 20
  kernel_width: 16
  pooled_levels: 3
  norm: plain-layer
  pooling: mean
  robust: true
  own_frame: true
data:
  class_path: ModelNet
  classes: 10
  val_fraction: 0  # the settings were chosen by cross-validation on the training shapes
  stretch: 0.2
  mirror: xy
  damage: 0.9
  batch_size: 64
  class_weights: inverse_sqrt
task:
  loss: {class_path: torch.nn.CrossEntropyLoss, label_smoothing: 0.1}
  optimizer: {class_path: zoo.tasks.Muon, lr: 0.006, weight_decay: 0.1}
trainer:
  max_epochs: 56
twin:
  n_components: 1024
  copies: 1
