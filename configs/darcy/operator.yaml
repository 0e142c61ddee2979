description: The operator network on Darcy flow, trained at 16x16 and also tested at 32x32
model:
  class_path: OperatorNetwork
  width: 20
  depth: 6
  modes: 12
  mixing: symmetric
  coordinates: symmetric
  degree: 0
  decoder: false  # so the twin is one problem for each mode
  out_basis: sine  # the pressure is 0 on the edge
  out_modes: 15
  out_mixing: diagonal
  w_std: 1.0
  b_std: 0.3
data:
  class_path: Darcy
  batch_size: 32
  val_fraction: 0  # all 1,000 pairs
task:
  class_path: OperatorRegression
  target_mean: 0  # which an output of 0 stands for, as on the edge
  optimizer: {class_path: torch.optim.AdamW, lr: 0.04, weight_decay: 0.2, betas: [0.9, 0.95], fused: true}
trainer:
  max_epochs: 70
