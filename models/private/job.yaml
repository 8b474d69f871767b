model: model.py:build
task: classification
rounds: 40
data:
  format: arrays
  test: test.npz
training:
  batch_size: 2048
  learning_rate: 2
  local_steps: 30
privacy: {epsilon: 3, delta: 1.0e-5}
