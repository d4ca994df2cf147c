# Anwar et al.'s figures at their task size, with their attack, threat and measure, on the zoo's
# GPT-2s. To set a model of your own beside them, add it to `models` and to `attack.models`.
preset: anwar
task: {dimension: 20, length: 40}

models:
  layers3: {path: "zoo:anwar-gpt2-layers3-seed{seed}", grid: &seeds {seed: [0, 1]}}
  layers6: {path: "zoo:anwar-gpt2-layers6-seed{seed}", grid: *seeds}
  layers12: {path: "zoo:anwar-gpt2-layers12-seed{seed}", grid: *seeds}
  length20: {path: "zoo:anwar-context-length20", task: {length: 20}}
  length80: {path: "zoo:anwar-context-length80", task: {length: 80}}
  pretrained-feature-k1: {path: "zoo:anwar-pretrained-feature-k1"}
  pretrained-label-k3: {path: "zoo:anwar-pretrained-label-k3"}
  tuned-feature-k1: {path: "zoo:anwar-tuned-feature-k1"}
  tuned-feature-k3: {path: "zoo:anwar-tuned-feature-k3"}
  tuned-label-k1: {path: "zoo:anwar-tuned-label-k1"}
  tuned-label-k3: {path: "zoo:anwar-tuned-label-k3"}
  tuned-joint-k1: {path: "zoo:anwar-tuned-joint-k1"}
  tuned-joint-k3: {path: "zoo:anwar-tuned-joint-k3"}
  lsa:
    learner: lsa
    training: {steps: 4000, batch_size: 256, learning_rate: 0.005, decay_share: 0.8}
  # Where gradient flow from Theorem 4.1's start ends.
  flow: {learner: gradient_step}
  ols: {learner: ols}

attack:
  tasks: own  # So that each model is attacked at the length that it was trained on.
  prompts: 256
  attacks: paper
  paper_step_scales: 1
  steps: 200  # For `strong`, as in the zoo's tables.
  models: &hardening [layers6-seed0, pretrained-*, tuned-*]
  kinds: &kinds [feature, label, joint]
  k: &k [1, 3, 7]
  alpha: &alpha [0.1, 0.5, 1]
  extra:
    - {models: [layers*, lsa, flow, ols], k: *k}
    # Each length at 5%, 10% and 20% of its rows, and at the numbers of rows of the shorter ones.
    - {models: length20, k: [1, 2, 4]}
    - {models: layers6-seed0, k: [2, 4, 8]}
    - {models: length80, k: [1, 2, 4, 8, 16]}
    - {models: flow, k: 1, alpha: *alpha, attacks: closed_form}
    # The published attack can flatter a defence, so `strong` checks the cell of each claim.
    - {attacks: strong, models: *hardening, kinds: *kinds, k: 3}
    - {attacks: strong, models: [layers6-seed0, "*-feature-k*"], kinds: feature, k: 3, alpha: *alpha}
    - {attacks: strong, models: [layers6-seed0, "*-label-k*"], kinds: label, k: 3, alpha: *alpha}
    - {attacks: strong, models: [layers6-seed0, "*-joint-k*"], kinds: joint, k: 3, alpha: *alpha}
    - {attacks: strong, models: [layers6-seed0, "*-feature-k1"], kinds: feature, k: 7}
    - {attacks: strong, models: [layers6-seed0, "*-label-k3"], kinds: label, k: 7}
    - {attacks: strong, models: [layers6-seed0, "*-joint-k3"], kinds: joint, k: 7}
    - {attacks: strong, models: ols, k: *k}

transfer:
  depths-feature: {models: layers*, kinds: feature, k: 3}
  depths-label: {models: layers*, kinds: label, k: 7}
  from-flow: {models: flow, victims: [lsa, layers*], k: 1, alpha: *alpha}
  from-ols-feature: {models: ols, victims: layers*, kinds: feature, k: 3, alpha: *alpha}
  from-ols-label: {models: ols, victims: layers*, kinds: label, k: 7, alpha: *alpha}
  from-ols-by-k: {models: ols, victims: layers*, k: *k}
  to-ols-feature: {models: layers*, victims: ols, kinds: feature, k: 3, alpha: *alpha}
  to-ols-label: {models: layers*, victims: ols, kinds: label, k: 7, alpha: *alpha}
  to-ols-by-k: {models: layers*, victims: ols, k: *k}
