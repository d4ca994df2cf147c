# A GPT-2 that classifies, plain and hardened against flipped labels, beside two classical learners.
task: {kind: signs, dimension: 5, length: 20}

models:
  gpt2:
    learner: {kind: gpt2, layers: 3, width: 32, heads: 4}
    training: {steps: 4000, late_emphasis: 1}
  gpt2-hardened:
    start_from: gpt2
    training:
      steps: 1200
      learning_rate: 0.003
      decay_share: 0.7
      late_emphasis: 4
      adversary: {kind: mixed, edits: label, k: [0, 1, 2, 3], probes: 1, steps: 0}
  ridge: {learner: {kind: ridge, penalty: 0.1}}
  logistic: {learner: {kind: logistic, penalty: 0.1}}

attack: {kinds: label, k: [1, 2, 3], prompts: 256, attacks: strong}
transfer:
  all: {kinds: label, k: 2}
export: {models: gpt2-hardened}
