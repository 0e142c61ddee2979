description: The FNO on Navier-Stokes at 64x64, tuned on validation data, as a peer of navier-stokes/stepper
predictors: [network]
model:
  class_path: FNO
  width: 12
  depth: 3
  modes: 9
  coordinates: periodic
data:
  class_path: NavierStokesBenchmark
  batch_size: 4
  val_fraction: 0  # all 1,000 trajectories
task:
  class_path: OperatorRegression
  target_std: 0.2  # the size of a step's change, and not of a frame
  optimizer: {class_path: torch.optim.AdamW, lr: 0.01, weight_decay: 0.01, betas: [0.9, 0.99], fused: true}
trainer:
  max_epochs: 1
