description: Continuous convolutions on upright ModelNet10 shapes; a score on a reduced copy is not comparable with papers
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
data:
  class_path: ModelNet
  classes: 10
  val_fraction: 0  # the settings were chosen by cross-validation on the training shapes
  stretch: 0.1
  mirror: xy
  damage: 0.5
  batch_size: 64
  class_weights: inverse_sqrt
task:
  loss: {class_path: torch.nn.CrossEntropyLoss, label_smoothing: 0.1}
  optimizer: {class_path: zoo.tasks.Muon, lr: 0.004, weight_decay: 0.1}
trainer:
  max_epochs: 30
twin:
  n_components: 1024
