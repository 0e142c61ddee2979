description: A functional after an operator layer classifies each ModelNet10 shape by its occupancy
model:
  class_path: FunctionalAfterOperator
  width: 16
  modes: 6
  nodes: 6
  activation: relu
  degree: 0
  w_std: 2.0
data:
  class_path: ModelNet
  classes: 10
  voxels: 12
  batch_size: 64
  stretch: 0.1
  mirror: xy
task:
  loss: {class_path: torch.nn.CrossEntropyLoss, label_smoothing: 0.1}
  optimizer: {class_path: torch.optim.AdamW, lr: 0.03, weight_decay: 0.02, fused: true}
trainer:
  max_epochs: 20
