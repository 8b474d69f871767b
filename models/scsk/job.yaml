model: model.py:build
task: classification
rounds: 60
data:
  format: arrays
  test: test.npz
training:
  batch_size: 32
  learning_rate: 0.05
  local_steps: 30
devices_per_round: 10
evaluate_every: 5
