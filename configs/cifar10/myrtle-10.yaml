description: The Myrtle-10 Gaussian kernel of Shankar et al., with ZCA whitening and flips, twin only
# They reach about 90%. Its 100,000 rows take 48 GB of disk, and 44 GB of memory for cholesky.
predictors: [nngp, ntk]  # theirs is the NNGP
model:
  class_path: ConvNet
  depth: 9
  pool_every: 3
  readout: gap
  activation: gaussian
  bias: false
  parameterization: ntk
data:
  class_path: CIFAR10
  val_fraction: 0
  zca: 1.0e-4
  mirror: true
  uncapped_statistics: true
  batch_size: 512
twin:
  exact: true
  ridge: 0
  fit_intercept: false
