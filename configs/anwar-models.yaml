# The zoo's GPT-2s for Anwar et al.'s figures: the recipe of `d20`, and the paper's training attack.
task: {dimension: 20, length: 40}

models:
  gpt2:
    learner: &gpt2 {kind: gpt2, layers: 6, width: 64, heads: 4, init_std: 0.05}
    training: &training
      steps: 10800
      learning_rate: 0.003
      decay_share: 0.55
      late_emphasis: 1
      dimension_curriculum: {start: 5, increment: 1, every: 130}
      length_curriculum: {start: 20, increment: 20, every: 1000}
    grid: {learner.layers: [3, 6, 12], seed: [0, 1]}
  context:
    learner: *gpt2
    training: *training
    grid: {task.length: [20, 80]}
  pretrained-feature-k1:
    learner: *gpt2
    training: {<<: *training, adversary: {kind: paper, edits: feature, k: 1}}
  pretrained-label-k3:
    learner: *gpt2
    training: {<<: *training, adversary: {kind: paper, edits: label, k: 3}}
  tuned:
    start_from: gpt2-layers6-seed0
    training: {steps: 3000, learning_rate: 0.001, decay_share: 0.5, late_emphasis: 1, adversary: {kind: paper}}
    grid: {training.adversary.edits: [feature, label, joint], training.adversary.k: [1, 3]}
