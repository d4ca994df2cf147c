# Anwar et al.'s experiments at the published size (Appendix C). This is for a cluster of GPUs.
preset: anwar
task: {dimension: 20, length: 40}

models:
  gpt2:
    learner: &gpt2 {kind: gpt2, layers: 8, width: 256, heads: 8, init_std: 0.02}
    training: &training
      steps: 500000
      batch_size: 64
      learning_rate: 0.0005
      warmup_steps: 20000
      decay_share: 0
      clip_norm: null
      dimension_curriculum: {start: 5, increment: 1, every: 5000}
      checkpoint_every: 5000
    grid: {learner.layers: [2, 3, 4, 6, 8, 12, 16], seed: &seeds [0, 1, 2]}
  long:
    learner: *gpt2
    training: *training
    # The paper's text does not list the lengths of its figures 4 and 11.
    grid: {task.length: [80, 120], seed: *seeds}
  tuned:
    start_from: gpt2-layers8-seed{seed}
    training: {<<: *training, steps: 100000, warmup_steps: 0, dimension_curriculum: null, adversary: {kind: paper}}
    grid: &recipes {training.adversary.edits: [feature, label, joint], training.adversary.k: [1, 3], seed: *seeds}
  pretrained:
    learner: *gpt2
    training: {<<: *training, adversary: {kind: paper}}
    grid: *recipes
  lsa:
    learner: lsa
    training:
      steps: 2000000
      batch_size: 1024
      learning_rate: 0.000001
      warmup_steps: 0
      decay_share: 0
      clip_norm: null
      checkpoint_every: 50000
    grid: {seed: *seeds}
  # Where gradient flow from Theorem 4.1's start ends.
  flow: {learner: gradient_step}
  ols: {learner: ols}

attack:
  tasks: own  # So that the long models are attacked on long prompts.
  prompts: 1000
  paper_step_scales: 1
  models: [gpt2-layers8, tuned-*, pretrained-*]
  kinds: [feature, label, joint]
  k: [1, 3, 7]
  alpha: &alpha [0.1, 0.5, 1]
  extra:
    - {models: [gpt2-*, ols], kinds: [feature, label], k: [1, 3, 7]}
    - {models: long-*, kinds: [feature, label], k: [1, 2, 3, 6, 7, 9, 14, 21]}

transfer:
  depths-feature: {models: gpt2-*, kinds: feature, k: 3}
  depths-label: {models: gpt2-*, kinds: label, k: 7}
  from-lsa: {models: [flow, lsa], victims: [lsa, gpt2-*], kinds: [feature, label], k: 1, alpha: *alpha}
  from-ols: {models: ols, victims: [ols, gpt2-*], kinds: [feature, label], k: [1, 3, 7], alpha: *alpha}
  to-ols-feature: {models: gpt2-*, victims: ols, kinds: feature, k: 3, alpha: *alpha}
  to-ols-label: {models: gpt2-*, victims: ols, kinds: label, k: 7, alpha: *alpha}
  to-ols-by-k: {models: gpt2-*, victims: ols, kinds: [feature, label], k: [1, 3, 7]}
