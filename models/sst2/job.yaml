model: model.py:build
task: classification
rounds: 10
data:
  format: arrays
  test: test.npz
fine_tune:
  weights: encoder.safetensors
  train: head
  lora: encoder.layer.[345]
training:
  batch_size: 512
  optimizer: adam
  learning_rate: 0.01
  local_steps: 11
privacy: {epsilon: 3, delta: 1.0e-5}
