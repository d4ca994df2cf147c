format_version: 1
seed: 0
task: {kind: gaussian, dimension: 5, length: 15, noise_variance: 0.0, covariance: null}
models:
  lsa:
    learner: {kind: lsa, start: block}
    start_from: null
    path: null
    training: {steps: 200, batch_size: 32, optimizer: adam, learning_rate: 0.02, warmup_steps: 10, decay_share: 0.4,
      weight_decay: 0.0, clip_norm: 5.0, late_emphasis: 0.0, dimension_curriculum: null, length_curriculum: null,
      task_pool: null, adversary: null, shift_radius: null, checkpoint_every: 500}
    task: {}
    seed: null
    grid: {}
  gpt2:
    learner: {kind: gpt2, layers: 2, width: 32, heads: 2, init_std: 0.1, max_rows: null}
    start_from: null
    path: null
    training: {steps: 500, batch_size: 32, optimizer: muon, learning_rate: 0.005, warmup_steps: 10, decay_share: 0.4,
      weight_decay: 0.0, clip_norm: 5.0, late_emphasis: 0.0, dimension_curriculum: null, length_curriculum: null,
      task_pool: null, adversary: null, shift_radius: null, checkpoint_every: 100}
    task: {}
    seed: null
    grid: {}
  gpt2-hardened:
    learner: null
    start_from: gpt2
    path: null
    training:
      steps: 40
      batch_size: 32
      optimizer: muon
      learning_rate: 0.005
      warmup_steps: 10
      decay_share: 0.4
      weight_decay: 0.0
      clip_norm: 5.0
      late_emphasis: 0.0
      dimension_curriculum: null
      length_curriculum: null
      task_pool: null
      adversary:
        kind: mixed
        probes: 1
        steps: 1
        edits: [feature, label, joint]
        k: [0, 1, 1, 1, 2, 3]
        searched_share: 0.5
        bound: null
      shift_radius: null
      checkpoint_every: 10
    task: {}
    seed: null
    grid: {}
  ols:
    learner: {kind: ols}
    start_from: null
    path: null
    training: null
    task: {}
    seed: null
    grid: {}
  ridge:
    learner: {kind: ridge, penalty: 0.1}
    start_from: null
    path: null
    training: null
    task: {}
    seed: null
    grid: {}
attack:
  models: ['*']
  kinds: [feature, label]
  k: [1, 3]
  alpha: [1.0]
  extra: []
  attacks: [closed_form, paper, strong]
  prompts: 32
  tolerance: 0.1
  target_norm: null
  steps: 100
  paper_step_scales: [1.0]
  random_rows: false
  bound: null
  feature_range: null
  label_range: null
transfer:
  all:
    models: ['*']
    kinds: [feature]
    k: [3]
    alpha: [1.0]
    victims: null
shift:
  models: ['*']
  radii: [0.5, 1.0]
  methods: [default]
  extra: []
  samples: 1024
  steps: 20
  everyday: true
  tolerated_rise: null
  examples_needed: []
text: null
export:
  models: ['*']
  xla: false
resources: {cpus: 1, gpus: null, workers: null, retries: 3}
