# Count the red circles in a picture. First run `python bin/shapes.py shapes`. See docs/images.md.
model: HuggingFaceTB/SmolVLM-256M-Instruct
output_dir: runs/shapes
data: shapes/train.jsonl
eval_data: shapes/test.jsonl
dataset_prompt_column: question
processor_kwargs: {do_image_splitting: false, size: {longest_edge: 512}}
rewards: [final_number]

prompts_per_step: 8
num_generations: 16
temperature: 1.5  # the model is sure of its wrong answers, and at 1 most groups would be flat
max_completion_length: 6
beta: 0
scale_rewards: group
learning_rate: 1.0e-5
num_train_epochs: 2
eval_steps: 20
