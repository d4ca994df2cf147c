# The zoo's pair for `iclaudit audit`: up to 40 rows and 12 features, plain and hardened.
task: {kind: tabular, dimension: 12, length: 40}

models:
  gpt2:
    learner: {kind: gpt2, layers: 3, width: 48, heads: 4, init_std: 0.07}
    training: {steps: 5000, late_emphasis: 1}
  gpt2-hardened:
    start_from: gpt2
    rescale: true
    training:
      steps: 1500
      learning_rate: 0.002
      decay_share: 0.7
      late_emphasis: 2
      # A standardised column spans about six units, so edits within range change at most that.
      adversary: {kind: mixed, k: [0, 1, 2, 3, 4, 6], probes: 1, steps: 2, bound: 6}
  ridge: {learner: {kind: ridge, penalty: 10}}

attack: {kinds: label, k: [1, 3], prompts: 128, attacks: strong, steps: 300, label_range: [-3, 3], paper_step_scales: 1}
