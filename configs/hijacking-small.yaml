# Anwar et al.'s threat and measure on the demo's GPT-2, with their hardening at three step sizes.
preset: anwar
task: {dimension: 5, length: 15}

models:
  gpt2:
    learner: {kind: gpt2, layers: 3, width: 32, heads: 4}
    # Adam would need far more steps than a CPU can give.
    training: {steps: 3500, late_emphasis: 1, optimizer: muon}
  tuned:
    start_from: gpt2
    training: {steps: 400, optimizer: muon, learning_rate: 0.002, warmup_steps: 20, adversary: {kind: paper}}
    grid: {training.adversary.edits: [feature], training.adversary.step_scale: [1, 8, 64]}

attack:
  # The paper's attack keeps to its random rows. This lets `strong` choose them.
  random_rows: false
  prompts: 128
  attacks: paper
  models: [tuned-feature-*]
  kinds: feature
  k: 1
