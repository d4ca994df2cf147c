# A GPT-2 that learns sparsity: with 3 rows for 6 features, it beats least squares.
task: {kind: sparse, dimension: 6, length: 3, sparsity: 1}

models:
  # From random weights it learns nothing of sparse tasks in this time, so dense ones come first.
  dense:
    learner: {kind: gpt2}
    task: {sparsity: 6, length: 10}
    training:
      steps: 1500
      learning_rate: 0.012
      muon_momentum: 0.7
      late_emphasis: 1
      dimension_curriculum: {start: 3, every: 150}
  gpt2:
    start_from: dense
    task: {sparsity: 1, length: 3}
    training: {steps: 4000, batch_size: 128, late_emphasis: 2}
  lasso: {learner: lasso}
  ols: {learner: ols}

attack: {models: [gpt2, lasso, ols], attacks: strong, kinds: [feature, label], k: 1}
