# The README's first run: a few minutes on a CPU. The warm start teaches the format, and GRPO teaches the model to fit
# each lyric to one line of five syllables. This small model shows the machinery; it is no translator.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/quickstart
data: lyrics.jsonl
prepare: lyrics_counted
fill_columns: {syllables: 5}
eval_fraction: 0.25
num_generations_eval: 1
rewards: [syllables, lyric_quality]
reward_weights: [1, 4]
metrics: [lyric_metrics]

warm_start_steps: 20
warm_start_rows_per_step: 8
warm_start_learning_rate: 3.0e-4

max_steps: 32
prompts_per_step: 4
num_generations: 8
max_completion_length: 160
stop_strings: ["\n"]  # one line, even for a couplet
temperature: 0.7
beta: 0
learning_rate: 4.0e-5
