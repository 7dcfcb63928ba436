# The recipe for rows with the lyric task's columns, if a command names none. It takes a few minutes on a CPU. This
# small model shows the machinery; it is no translator.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/quickstart  # the quickstart's too, so that `--resume` finds a run whichever recipe began it
data: lyrics.jsonl
prepare: lyrics
eval_fraction: 0.15
max_eval_rows: 48
num_generations_eval: 2
rewards: [lyric_quality, strict_format, language]
reward_weights: [2, 0.5, 0.5]
metrics: [lyric_metrics]

warm_start_steps: 6

max_steps: 10
prompts_per_step: 4
num_generations: 8
max_completion_length: 112  # the sample's longest demonstration has 100 tokens
