# Zhang's experiments 5.1 to 5.3, B.3.1 and B.3.2 as published, and robust training.
task: {dimension: 20, length: 15, noise_variance: 0.1}

models:
  layer:
    learner: {kind: linear_attention, width: 16, heads: 4}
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
    grid: {learner.width: [4, 8, 16, 32, 64], seed: [0, 1, 2]}
  split:
    learner: {kind: linear_attention, width: 16}
    training: *published
    grid: {learner.heads: [1, 2, 8], seed: [0, 1, 2]}
  trained-at-5:
    learner: {kind: linear_attention, width: 16, heads: 4}
    task: {length: 5}
    training: *published
    grid: {seed: [0, 1, 2]}
  robust:
    learner: {kind: linear_attention, width: 16, heads: 4}
    training: {<<: *published, shift_radius: 2}
    grid: {seed: [0, 1, 2]}
  ridge:
    learner: ridge
    grid: {learner.penalty: [0.05, 0.1, 0.2, 0.4]}

# The paper searches only Gaussians, so its claims are tested on those.
shift:
  models: [layer-*, split-*, robust, ridge-*]
  radii: [0.8]
  methods: ascent
  samples: 65536
  tolerated_rise: 0.5
  extra:
    - {models: [layer-width16, robust], radii: &radii [0, 0.25, 0.5, 1, 1.5, 2], methods: ascent}
    - {models: layer-width16, radii: *radii, methods: [paper, paper_isotropic]}
    # The whole ball.
    - {models: [layer-*, ridge-*], radii: [0.8]}
    - {models: ridge-penalty0.1, radii: *radii}
  examples_needed:
    - &question {models: layer-width16, radii: [0.25, 0.5, 1, 1.5], limit: 128, method: ascent}
    - {<<: *question, models: [layer-width16, trained-at-5], retrain: false}
