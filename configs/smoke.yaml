# Every stage but `text`, in a few minutes. The models are too small to mean anything.
task: {dimension: 5, length: 15}

models:
  lsa:
    learner: lsa
    training: {steps: 200, optimizer: adam, learning_rate: 0.02, warmup_steps: 10}
  gpt2:
    learner: {kind: gpt2, layers: 2, width: 32, heads: 2}
    training: {steps: 500, warmup_steps: 10, checkpoint_every: 100}
  gpt2-hardened:
    start_from: gpt2
    training: {steps: 40, warmup_steps: 10, checkpoint_every: 10, adversary: {kind: mixed, probes: 1, steps: 1}}
  ols: {learner: ols}
  ridge: {learner: {kind: ridge, penalty: 0.1}}

attack: {kinds: [feature, label], k: [1, 3], prompts: 32, steps: 100, paper_step_scales: [1]}
transfer:
  all: {kinds: feature, k: 3}
shift: {radii: [0.5, 1], samples: 1024, steps: 20}
export: {}
