# A GPT-2 that learns sparsity: with 5 rows for 10 features, it beats least squares.
task: {kind: sparse, dimension: 10, length: 5, sparsity: 1}

# On such short prompts alone it learns no more than least squares in this time. So it starts on
# dense tasks, and then learns sparsity from long prompts, where that is plain to see.
models:
  dense:
    learner: {kind: gpt2, layers: 4, width: 40}
    task: {sparsity: 10, length: 20}
    training:
      steps: 900
      learning_rate: 0.01
      muon_momentum: 0.7
      decay_share: 0.1
      late_emphasis: 1
      dimension_curriculum: {start: 3, every: 100}
  long:
    start_from: dense
    task: {sparsity: 1, length: 20}
    training: {steps: 12000}
  gpt2: {start_from: long, task: {length: 5}}
  lasso: {learner: lasso}
  ols: {learner: ols}

attack: {models: [gpt2, lasso, ols], attacks: strong, kinds: [feature, label], k: 1}
