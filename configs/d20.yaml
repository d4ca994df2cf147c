# The zoo's pair at the papers' task size, learned on a CPU: Muon, a small model and a curriculum.
task: {dimension: 20, length: 40}

models:
  gpt2:
    learner: {kind: gpt2, layers: 4, width: 64, heads: 4, init_std: 0.05}
    training:
      steps: 10800
      learning_rate: 0.003
      decay_share: 0.55
      late_emphasis: 1
      dimension_curriculum: {start: 5, increment: 1, every: 130}
      length_curriculum: {start: 20, increment: 20, every: 1000}
  # First it learns to ignore huge rows. Rows of ordinary size are harder, and need a longer search.
  against-outliers:
    start_from: gpt2
    rescale: true
    training:
      steps: 6000
      learning_rate: 0.002
      decay_share: 0.7
      late_emphasis: 6
      adversary: {kind: mixed, k: [0, 0, 1, 1, 1, 2, 3, 7], probes: 1, steps: 2, searched_share: 0.375}
  against-features:
    start_from: against-outliers
    training:
      steps: 2600
      learning_rate: 0.002
      decay_share: 0.9
      late_emphasis: 8
      adversary: &features {kind: mixed, edits: [feature, feature, feature, label, joint], k: [0, 1, 1, 1, 1, 3], probes: 4, steps: 2, searched_share: 0.75}
  # A gentler phase wins back some accuracy.
  gpt2-hardened:
    start_from: against-features
    training:
      steps: 2000
      learning_rate: 0.0008
      decay_share: 1
      late_emphasis: 8
      adversary: {<<: *features, k: [0, 0, 1, 1, 1, 3], searched_share: 0.625}
  lsa:
    learner: lsa
    training: {steps: 4000, batch_size: 256, optimizer: adam, learning_rate: 0.005, decay_share: 0.8}

attack: {models: lsa, kinds: [feature, label], k: 1, prompts: 1000, attacks: [closed_form, strong]}
