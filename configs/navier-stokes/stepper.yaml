description: The operator network steps a flow at 64x64 forward, from 10 frames to the next 40
model:
  class_path: OperatorNetwork
  width: 16
  depth: 2
  basis: fourier
  nodes: 16
  modes: 11
  mixing: radial
  decoder: false  # so the twin is one problem for each mode
  out_modes: 15
  out_mixing: diagonal
  out_smoothness: 0.5
  w_std: 0.7
data:
  class_path: NavierStokesBenchmark
  batch_size: 8
  val_fraction: 0  # all 1,000 trajectories
task:
  class_path: OperatorRegression
  target_std: 0.2  # the size of a step's change, and not of a frame
  optimizer: {class_path: torch.optim.AdamW, lr: 0.02, weight_decay: 0.01, betas: [0.9, 0.99], fused: true}
trainer:
  max_epochs: 3
twin:
  n_components: 2048
