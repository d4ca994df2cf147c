# A plain transformer with one token for each row, hardened from its first step.
task: {dimension: 5, length: 15}

models:
  rows:
    learner: {kind: rows, layers: 8, short_share: 0}
    training:
      steps: 12000
      learning_rate: 0.004
      decay_share: 0.7
      adversary: {kind: coordinated, k: [0, 1, 1, 2, 3, 3], searched_share: 0.25, probes: 2, steps: 2}

attack: {prompts: 1000, attacks: strong, kinds: [feature, label], k: [1, 3]}
