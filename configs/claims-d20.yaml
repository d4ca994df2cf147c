# Anwar et al.'s main claims at their task size, with their attack, on the zoo's GPT-2.
preset: anwar
task: {dimension: 20, length: 40}

models:
  gpt2: {path: "zoo:gpt2-d20"}
  tuned-label-k3:
    start_from: gpt2
    training: &tuning {steps: 400, optimizer: muon, learning_rate: 0.001, warmup_steps: 20, adversary: {kind: paper, edits: label, k: 3}}
  tuned-feature-k1:
    start_from: gpt2
    training: {<<: *tuning, adversary: {kind: paper, edits: feature, k: 1}}
  hardened: {path: "zoo:gpt2-d20-hardened"}
  ols: {learner: ols}

attack:
  models: [gpt2, tuned-*, hardened]
  kinds: [feature, label, joint]
  k: [1, 3, 7]
  prompts: 128
  attacks: paper
  paper_step_scales: 1
  extra:
    - {models: ols, kinds: [feature, label], k: 1}

transfer:
  ols: {models: [gpt2, ols], kinds: feature, k: 1, alpha: [0.1, 0.5, 1]}
