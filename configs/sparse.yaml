# A GPT-2 that learns sparsity: with 6 rows for 10 features, it beats least squares.
task: {kind: sparse, dimension: 10, length: 6, sparsity: 1}

models:
  gpt2:
    learner: {kind: gpt2}
    training: {steps: 5000, late_emphasis: 2}
  lasso: {learner: lasso}
  ols: {learner: ols}

attack: {attacks: strong, kinds: [feature, label], k: 1}
