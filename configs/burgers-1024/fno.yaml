description: The FNO on Burgers at 1,024 points, tuned on validation data, as a peer of burgers-1024/operator
predictors: [network]
model:
  class_path: FNO
  width: 32
  modes: 31
  coordinates: none
  w_std: 0.4
  b_std: 0.5
data:
  class_path: BurgersBenchmark
  batch_size: 4
  val_fraction: 0  # all 1,000 pairs
task:
  class_path: OperatorRegression
  h1_weight: 0.3
  optimizer: {class_path: torch.optim.AdamW, lr: 0.003, weight_decay: 0.05, betas: [0.9, 0.99], fused: true}
trainer:
  max_epochs: 25
