# A learner with a solver built in, trained until three edited rows of fifteen do not move it.
task: {dimension: 5, length: 15}

models:
  solver:
    learner: solver
    training:
      steps: 1200
      optimizer: adam
      learning_rate: 0.03
      warmup_steps: 20
      adversary: {kind: coordinated, k: [0, 1, 2, 3, 3, 3], searched_share: 0}

attack: {prompts: 1000, attacks: strong, kinds: [feature, label], k: [1, 3]}
