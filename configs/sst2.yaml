# Zhang's text study (B.1.2). It needs the `text` extra and your own copy of the sentences:
#   iclaudit run --config=sst2 --set=text.path=train.tsv
text:
  encoder: hf://google-bert/bert-base-uncased
  sentences: 1000
  max_tokens: 64
  dimension: 50
  length: 15
  widths: [4, 8, 16, 32, 64]
  seeds: [0, 1, 2]
  epochs: 20
  radii: [0, 0.05, 0.1, 0.2, 0.3, 0.5, 1, 2, 4, 8]
