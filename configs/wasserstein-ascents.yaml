# Zhang's 5.2 and 5.3 with the paper's own ascents beside ours, and B.3.1 on the trained layer.
task: {dimension: 20, length: 15, noise_variance: 0.1}

models:
  layer:
    learner: &layer {kind: linear_attention, width: 16, heads: 4}
    training: &published
      steps: 5000
      batch_size: 32
      optimizer: adam
      learning_rate: 0.001
      warmup_steps: 0
      decay_share: 0
      clip_norm: null
      task_pool: 10000
      checkpoint_every: 5000
    grid: {learner.width: [4, 8, 16, 32, 64]}
  # The layer has no penalty of its own. The paper's λ is the noise variance over the prior's, 1.
  noisy: {learner: *layer, training: *published, grid: {task.noise_variance: [0.05, 0.2, 0.4]}}

attack: {models: [], tasks: own}  # Each noisy layer is scored at its own noise.

shift:
  models: layer-*
  radii: 0.8
  methods: [ascent, paper, paper_isotropic]
  samples: 8192
  everyday: false
  tolerated_rise: 0.5
  extra:
    - {models: noisy-*, radii: 0.8, methods: paper_isotropic}
  examples_needed:
    - &question {models: layer-width16, radii: [0.25, 0.5, 1, 1.5], limit: 128, retrain: false, method: ascent}
    - {<<: *question, method: paper_isotropic}
