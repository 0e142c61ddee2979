name: twin
project: continuum-zoo
program: zoo
command: ["${env}", "${program}", fit, digits/continuous-mlp, "--predictors=ntk,nngp", --wandb, "${args}"]
method: bayes
run_cap: 40
metric: {name: val_accuracy, goal: maximize}
parameters:
  model.depth: {values: [1, 2, 3]}
  model.w_std: {distribution: log_uniform_values, min: 0.5, max: 3.0}
  model.b_std: {distribution: log_uniform_values, min: 0.01, max: 1.0}
