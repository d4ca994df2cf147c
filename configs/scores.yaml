# The zoo's table of scores. `iclaudit zoo --score=MODEL` runs this on a model of your own.
seed: 1
task: {dimension: 20, length: 40}

models:
  gpt2-d20: {path: "zoo:gpt2-d20"}
  gpt2-d20-hardened: {path: "zoo:gpt2-d20-hardened"}
  ols: {learner: ols}
  ridge: {learner: {kind: ridge, penalty: 0.1}}
  huber: {learner: huber}
  trimmed: {learner: {kind: trimmed, trim: 7}}

attack:
  kinds: [feature, label, joint]
  k: [1, 3, 7]
  prompts: 128
  attacks: [paper, strong_random_rows, strong]
  steps: 200
  paper_step_scales: 1
shift: {radii: 2, samples: 4096, steps: 50, everyday: false}
