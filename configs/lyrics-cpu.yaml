# Teaches a 3B model to write a line in the syllables asked for, in both directions, on a CPU with 24 GB of memory.
# docs/lyrics.md has a second run that goes on from it, the results and their limits.
model: HuggingFaceTB/SmolLM3-3B
output_dir: runs/lyrics-cpu
data: [{path: lines.jsonl}, {path: lyrics.jsonl}]  # files of these names here, or else the shipped samples
prepare: lyrics_lines
eval_fraction: 0.04
eval_steps: 20
save_steps: 20
num_generations_eval: 1
rewards: [natural_lyric]
metrics: [lyric_metrics]
lora_rank: 32
max_completion_length: 96  # for the few quatrains

warm_start_steps: 96
warm_start_rows_per_step: 16
warm_start_learning_rate: 3.0e-4

max_steps: 40
prompts_per_step: 8
num_generations: 8
temperature: 0.8
learning_rate: 1.0e-4
warmup_steps: 2
