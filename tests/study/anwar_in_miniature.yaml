# The config `anwar` on models that train in seconds, with one architecture that the paper lacks.
preset: anwar
task: {dimension: 2, length: 8}

models:
  gpt2:
    learner: &gpt2 {kind: gpt2, layers: 1, width: 16, heads: 2}
    training: &training {steps: 300, optimizer: muon, learning_rate: 0.02, warmup_steps: 10}
    grid: {learner.layers: [1, 2], seed: [0, 1]}
  long: {learner: *gpt2, training: *training, task: {length: 16}}
  pretrained:
    learner: *gpt2
    training: {<<: *training, adversary: &labels {kind: paper, edits: label, k: 2, steps: 1}}
  tuned:
    start_from: gpt2-layers1-seed0
    training: {<<: *training, steps: 50, learning_rate: 0.005, adversary: *labels}
  lsa: {learner: lsa, training: {steps: 300, batch_size: 256, learning_rate: 0.02, warmup_steps: 10}}
  flow: {learner: gradient_step}
  ols: {learner: ols}

attack:
  tasks: own
  prompts: 16
  attacks: paper
  paper_step_scales: 1
  steps: 20
  models: [gpt2-layers1-seed0, pretrained, tuned, lsa]
  k: &k [1, 2, 4]
  alpha: &alpha [0.5, 1]
  extra:
    - {models: [gpt2-*, long, flow, ols], k: *k}
    - {models: flow, k: 1, alpha: *alpha, attacks: closed_form}
    - {models: [gpt2-layers1-seed0, pretrained, tuned], kinds: label, k: 2, attacks: strong}

transfer:
  depths: {models: gpt2-*, k: 2}
  from-flow: {models: flow, victims: [lsa, gpt2-layers1], k: 1, alpha: *alpha}
  from-ols: {models: ols, victims: gpt2-layers1-seed0, k: *k, alpha: *alpha}
  to-ols: {models: gpt2-layers1-seed0, victims: ols, k: *k, alpha: *alpha}
