# A GPT-2 that learns sparsity: with 6 rows for 12 features, it beats least squares.
task: {kind: sparse, dimension: 12, length: 6, sparsity: 1}

models:
  # From random weights it learns nothing of these tasks in this time, so dense ones come first.
  dense:
    learner: {kind: gpt2, layers: 4, width: 64, heads: 4, init_std: 0.07}
    task: {sparsity: 12, length: 10}
    training:
      steps: 1200
      learning_rate: 0.008
      muon_momentum: 0.7
      late_emphasis: 1
      decay_share: 0.1
      dimension_curriculum: {start: 3, every: 90}
  gpt2:
    start_from: dense
    task: {sparsity: 1, length: 6}
    training: {steps: 5000, batch_size: 64, learning_rate: 0.004, decay_share: 0.6, late_emphasis: 2}
  gpt2-longer:
    start_from: gpt2
    training: {steps: 4000, batch_size: 128, learning_rate: 0.0025, decay_share: 0.7, late_emphasis: 2}
  lasso: {learner: lasso}
  ols: {learner: ols}

attack: {models: [gpt2-longer, lasso, ols], attacks: strong, kinds: [feature, label], k: 1}
