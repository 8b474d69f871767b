# After Saitou (SCSK R&D). Every case has the same data, and 18,000 steps in all.
job: job.yaml
data: train.npz
cases:
  - {name: 10 nodes, devices: 10}
  - {name: 50 nodes, devices: 50}
  - {name: 100 nodes, devices: 100}
  - {name: 3 disjoint, devices: 3, split: disjoint, set: [rounds=600, training.local_steps=10]}
  - {name: 5 disjoint, devices: 5, split: disjoint, set: [rounds=600, training.local_steps=6]}

  # The study had no defences against wrong labels.
  - name: 1 of 10 wrong
    devices: 10
    mislabel: 1
    methods: &federated [federated]
    set: &undefended [defences=none]
  - {name: 1 of 50 wrong, devices: 50, mislabel: 1, methods: *federated, set: *undefended}
  - {name: 1 of 100 wrong, devices: 100, mislabel: 1, methods: *federated, set: *undefended}
  - {name: 20% alike, devices: 10, mislabel: 2, methods: *federated, set: *undefended}
  - {name: 50% alike, devices: 10, mislabel: 5, methods: *federated, set: *undefended}
  - {name: 80% alike, devices: 10, mislabel: 8, methods: *federated, set: *undefended}
  - {name: 20% apart, devices: 10, mislabel: 2, mapping: own, methods: *federated, set: *undefended}
  - {name: 50% apart, devices: 10, mislabel: 5, mapping: own, methods: *federated, set: *undefended}
  - {name: 80% apart, devices: 10, mislabel: 8, mapping: own, methods: *federated, set: *undefended}
