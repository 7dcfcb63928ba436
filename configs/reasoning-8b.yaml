# Long reasoning with an 8B model, on 8 cards of 80 GB. See docs/scaling.md.
model: Qwen/Qwen3-8B
output_dir: runs/reasoning-8b
data: openai/gsm8k  # a stand-in: pass --data for problems that need long reasoning
dataset_config: main
dataset_test_split: test
dataset_prompt_column: question
max_eval_rows: 128
system_prompt: "Solve the problem step by step. End with a line of the form: #### 42"
rewards: [final_number]

prompts_per_step: 64
num_generations: 8
max_prompt_length: 1024
max_completion_length: 8192
mask_truncated_completions: true

loss_type: dapo
scale_rewards: group
epsilon_high: 0.28
beta: 0  # no reference, which saves a copy of the weights and a pass over every token
learning_rate: 1.0e-6
max_steps: 500
eval_steps: 25
save_minutes: 60
save_total_limit: 2
