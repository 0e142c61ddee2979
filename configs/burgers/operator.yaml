description: The operator network on Burgers' equation, from the initial state to 16 frames at once
model:
  class_path: OperatorNetwork
  width: 24
  depth: 3
  basis: fourier
  modes: 16
  mixing: convolution
  coordinates: none
  w_std: 0.5
data:
  class_path: Burgers
  batch_size: 16
task:
  class_path: OperatorRegression
  optimizer: {class_path: torch.optim.AdamW, lr: 0.03, weight_decay: 0.01, betas: [0.9, 0.95], fused: true}
trainer:
  max_epochs: 60
twin:
  solver: features  # the exact one takes some minutes
  n_components: 2048
