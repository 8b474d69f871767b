model: model.py:build
task: anomaly
rounds: 30
false_alarms: 0.01
data:
  format: table
  label: state   # Optional: it only scores the model, and keeps known faults out of training.
  time: cycle
  group: engine
  window: 10
training:
  batch_size: 32
  learning_rate: 0.1
  local_steps: 30
