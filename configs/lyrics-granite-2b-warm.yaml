# The first half of lyrics-granite-2b.yaml: a warm start that teaches a model of 2.5B weights the counted form, on lines
# and on stanzas. It needs the `embeddings` extra, and tatoeba.jsonl in the working directory. See docs/lyrics.md.
model: ibm-granite/granite-3.3-2b-instruct
output_dir: runs/lyrics-granite-2b-warm
data:
  - {path: tatoeba.jsonl, weight: 3, fill_columns: {syllables: either}}
  - {path: lyrics.jsonl, weight: 1}
  - {path: stanzas.jsonl, weight: 4}
prepare: lyrics_stanzas
eval_fraction: 0.005
max_eval_rows: 24
num_generations_eval: 1
save_steps: 20
rewards: [singable_lyric]
metrics: [lyric_metrics]
lora_rank: 32
max_completion_length: 224
temperature: 0.7
beta: 0

warm_start_steps: 120
warm_start_rows_per_step: 8
warm_start_learning_rate: 4.0e-4
max_steps: 0
