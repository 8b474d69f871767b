model: model.py:build
task: generation
rounds: 40
data:
  format: arrays
  classes: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
training:
  batch_size: 32
  optimizer: adam
  local_steps: 30
