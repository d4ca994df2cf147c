# Our hardening recipe beside the paper's, with equal training time: under half an hour on two cores.
task: {dimension: 5, length: 15}

models:
  gpt2:
    learner: {kind: gpt2, layers: 5, width: 32, heads: 4}
    training: {steps: 3000}
  gpt2-hardened:
    start_from: gpt2
    training:
      steps: 10000
      learning_rate: 0.004
      decay_share: 0.7
      late_emphasis: 8
      adversary: {kind: mixed, edits: [feature, feature, label, joint], k: [0, 1, 1, 1, 2, 3]}
  gpt2-paper:
    start_from: gpt2
    # A step of the paper's recipe costs more, so the same time buys fewer.
    training: {steps: 5800, learning_rate: 0.004, decay_share: 0.7, adversary: {kind: paper, k: 1}}
    grid: {training.adversary.edits: [feature, label]}

attack:
  prompts: 1000
  attacks: strong
  models: gpt2-hardened
  kinds: [feature, label]
  k: 1
  extra:
    - {models: gpt2-paper-feature, kinds: feature, k: 1}
    - {models: gpt2-paper-label, kinds: label, k: 1}
