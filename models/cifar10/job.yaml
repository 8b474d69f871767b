model: model.py:build
task: classification
rounds: 120
data:
  format: images
training:
  batch_size: 32
  learning_rate: 0.1
  local_steps: 40
