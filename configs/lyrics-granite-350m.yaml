# Lines with the syllables asked for, in both directions, from a model that trains on a CPU. It needs the `embeddings`
# extra, and a few thousand pairs as --data: the sample is too small. docs/lyrics.md has the command and the results.
model: ibm-granite/granite-4.0-350m
output_dir: runs/lyrics-granite-350m
data: lyrics.jsonl
prepare: lyrics_counted
fill_columns: {syllables: either}
eval_fraction: 0.01
max_eval_rows: 64
num_generations_eval: 1
eval_steps: 20
save_steps: 20
rewards: [singable_lyric]
metrics: [lyric_metrics]
lora_rank: 32

warm_start_steps: 160
warm_start_rows_per_step: 16
warm_start_learning_rate: 5.0e-4

max_steps: 40
prompts_per_step: 12
num_generations: 6
max_completion_length: 96  # a few demonstrations have over 64 tokens
temperature: 0.7
beta: 0
scale_rewards: group
learning_rate: 1.0e-4
warmup_steps: 3
