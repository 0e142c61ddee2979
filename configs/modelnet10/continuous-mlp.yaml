description: A continuous MLP with affine pieces on ModelNet10's occupancy grids
model:
  class_path: ContinuousMLP
  width: 256
  depth: 2
  activation: relu
  w_std: 1.0
data:
  class_path: ModelNet
  classes: 10
  voxels: 12
  batch_size: 64
  stretch: 0.1
  mirror: xy
task:
  loss: {class_path: torch.nn.CrossEntropyLoss, label_smoothing: 0.1}
  optimizer: {class_path: torch.optim.AdamW, lr: 0.003, weight_decay: 0.1, fused: true}
trainer:
  max_epochs: 20
