# GRPO for syllables and rhymes, in both directions, on the adapter that lyrics-granite-2b-warm.yaml has trained.
# docs/lyrics.md has the commands, the results and their limits.
model: runs/lyrics-granite-2b-warm/reference
output_dir: runs/lyrics-granite-2b
data:
  - {path: tatoeba.jsonl, weight: 4, fill_columns: {syllables: either}}
  - {path: lyrics.jsonl, weight: 2}
  - {path: stanzas.jsonl, weight: 3}
prepare: lyrics_stanzas
max_prompt_length: 64  # leaves out the quatrains, each of which costs four lines' time for one reward
eval_fraction: 0.005
max_eval_rows: 24
num_generations_eval: 1
save_steps: 5
rewards: [singable_lyric]
metrics: [lyric_metrics]

max_steps: 45
prompts_per_step: 8
num_generations: 6
max_completion_length: 224
temperature: 0.7
scale_rewards: batch
beta: 0
learning_rate: 1.0e-4
warmup_steps: 3
