description: A larger network on Burgers at 1,024 points, for the papers' 500 epochs on a GPU (not yet run)
predictors: [network]
model:
  class_path: OperatorNetwork
  width: 64
  depth: 4
  gated: true
  basis: fourier
  nodes: 128
  modes: 33
  mixing: radial
  coordinates: none
  decoder: false
  out_modes: 97
  out_mixing: diagonal
  out_smoothness: 1.0
  w_std: 0.5
  b_std: 0.5
data:
  class_path: BurgersBenchmark
  batch_size: 20
  val_fraction: 0  # all 1,000 pairs
task:
  class_path: OperatorRegression
  h1_weight: 0.3
  optimizer: {class_path: torch.optim.AdamW, lr: 0.003, weight_decay: 0.01, betas: [0.9, 0.99], fused: true}
trainer:
  accelerator: gpu
  max_epochs: 500
