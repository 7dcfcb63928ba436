# The README's first run, a few minutes on a CPU. From the reward alone, the model learns to answer a question about a
# line of a song. For a task of your own, copy this file, and change the data, the prompt and the reward.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/quickstart

data: lyric_questions.csv
dataset_prompt_column: question
system_prompt: Answer in one word.
rewards: [word_f1]
max_completion_length: 12

eval_fraction: 0.15
max_steps: 48
