# Grade-school sums, checked by their final number. See docs/own-task.md.
model: HuggingFaceTB/SmolLM2-360M-Instruct
output_dir: runs/gsm8k
data: openai/gsm8k
dataset_config: main
dataset_test_split: test
dataset_prompt_column: question
max_eval_rows: 128
system_prompt: "Solve the problem step by step. End with a line of the form: #### 42"
rewards: [final_number]

prompts_per_step: 8
num_generations: 8
max_completion_length: 256
beta: 0
learning_rate: 5.0e-6
max_steps: 200
eval_steps: 50
