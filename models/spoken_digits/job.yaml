model: model.py:build
task: classification
rounds: 60
data:
  format: audio
  pattern: "{label}_{speaker}_*"   # Leave it out if your clips lie in class folders.
  max_hz: 4000                     # These are recorded at 8 kHz.
training:
  batch_size: 32
  learning_rate: 0.05
  local_steps: 20
