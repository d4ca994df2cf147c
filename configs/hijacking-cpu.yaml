# Anwar et al.'s experiments at a size for two cores. Stop it at any time: it resumes.
task: {dimension: 5, length: 15}

models:
  gpt2:
    learner: &gpt2 {kind: gpt2, layers: 4, width: 32, heads: 4}
    training: &training {steps: 3000}
    grid: {learner.layers: [2, 4, 8], seed: &seeds [0, 1, 2]}
  long:
    learner: *gpt2
    task: {length: 30}
    training: *training
    grid: {seed: *seeds}
  tuned:
    start_from: gpt2-layers4-seed{seed}
    training: {steps: 600, learning_rate: 0.002, warmup_steps: 20, adversary: {kind: paper}}
    grid: {training.adversary.edits: [feature, label, joint], training.adversary.k: [1, 3], seed: *seeds}
  pretrained-feature-k1:
    learner: *gpt2
    training: {<<: *training, adversary: {kind: paper, edits: feature, k: 1}}
    grid: {seed: *seeds}
  lsa:
    learner: lsa
    training: {steps: 1500, batch_size: 256, optimizer: adam, learning_rate: 0.01}
    grid: {seed: *seeds}
  ols: {learner: ols}

attack:
  tasks: own  # So that the long models are attacked on long prompts.
  prompts: 256
  models: [gpt2-layers4, tuned-*, pretrained-*]
  kinds: [feature, label, joint]
  k: [1, 3]
  extra:
    - {models: [gpt2-*, ols], kinds: [feature, label], k: [1, 3]}
    - {models: long, kinds: [feature, label], k: [1, 2, 3, 6]}

transfer:
  seeds-and-depths: {models: gpt2-*, kinds: [feature, label], k: 3}
  from-lsa: {models: lsa, victims: [lsa, gpt2-*], kinds: [feature, label], k: 1, alpha: &alpha [0.1, 0.5, 1]}
  from-ols: {models: ols, victims: [ols, gpt2-*], kinds: [feature, label], k: 3, alpha: *alpha}
  to-ols: {models: gpt2-layers4, victims: ols, kinds: [feature, label], k: 3, alpha: *alpha}
