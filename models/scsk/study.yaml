# After Saitou (SCSK R&D). Every case has the same data, and 18,000 steps in all.
job: job.yaml
data: train.npz
cases:
  - {name: 10 nodes, devices: 10}
  - {name: 50 nodes, devices: 50}
  - {name: 100 nodes, devices: 100}
  - {name: 3 disjoint, devices: 3, split: disjoint, set: [rounds=600, training.local_steps=10]}
  - {name: 5 disjoint, devices: 5, split: disjoint, set: [rounds=600, training.local_steps=6]}

  - {name: 10% wrong, devices: 10, mislabel: 1}
  - {name: 20% wrong alike, devices: 10, mislabel: 2}
  - {name: 50% wrong alike, devices: 10, mislabel: 5}
  - {name: 80% wrong alike, devices: 10, mislabel: 8}
  - {name: 20% wrong apart, devices: 10, mislabel: 2, mapping: own}
  - {name: 50% wrong apart, devices: 10, mislabel: 5, mapping: own}
  - {name: 80% wrong apart, devices: 10, mislabel: 8, mapping: own}

  # Whether more nodes dilute one attacker, where nothing else stops it.
  - {name: 1 of 10 undefended, devices: 10, mislabel: 1, methods: [federated], set: [defences=none]}
  - {name: 1 of 50 undefended, devices: 50, mislabel: 1, methods: [federated], set: [defences=none]}
  - {name: 1 of 100 undefended, devices: 100, mislabel: 1, methods: [federated], set: [defences=none]}
