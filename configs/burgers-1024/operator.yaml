description: The operator network on Burgers' equation at 1,024 points, also tested at 4,096
model:
  class_path: OperatorNetwork
  width: 32
  depth: 3
  gated: true
  basis: fourier
  nodes: 64
  modes: 33
  mixing: radial
  coordinates: none
  decoder: false  # so the twin is one problem for each mode
  out_modes: 63
  out_mixing: diagonal
  out_smoothness: 1.0
  w_std: 0.5
  b_std: 0.5
data:
  class_path: BurgersBenchmark
  batch_size: 16
  val_fraction: 0  # all 1,000 pairs
task:
  class_path: OperatorRegression
  h1_weight: 0.3
  optimizer: {class_path: torch.optim.AdamW, lr: 0.006, weight_decay: 0.05, betas: [0.9, 0.99], fused: true}
trainer:
  max_epochs: 150
