model: model.py:build
task: regression
rounds: 60
data:
  format: table
  label: remaining
  time: cycle
  group: engine
  window: 30
training:
  batch_size: 32
  learning_rate: 0.03
  learning_rate_schedule: cosine
  local_steps: 30
