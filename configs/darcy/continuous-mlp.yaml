description: A continuous MLP from Darcy's 256 values of the medium to its 256 of the pressure
model:
  class_path: ContinuousMLP
  width: 256
  depth: 2
  activation: relu
  w_std: 1.0
data:
  class_path: Darcy
  batch_size: 32
task:
  class_path: OperatorRegression
  optimizer: {class_path: torch.optim.AdamW, lr: 0.003, weight_decay: 0.1, fused: true}
trainer:
  max_epochs: 60
