# Qwen2.5-3B on the classic rewards, with the settings of a TRL 0.14 script. See docs/lyric-task.md.
model: Qwen/Qwen2.5-3B-Instruct
output_dir: runs/lyrics-qwen2.5-3b
seed: 42
data: lyrics.jsonl  # a file of that name here, or else the shipped sample; pass --data for another
prepare: lyrics
eval_fraction: 0.1
rewards: [xmlcount, soft_format, strict_format, bleu]
metrics: [lyric_metrics]

prompts_per_step: 16  # a batch of 4, accumulation of 2 and 2 ranks, as TRL 0.14 counted
num_generations: 8
max_completion_length: 768
temperature: 0.9
top_k: 50

loss_type: grpo
scale_rewards: group
beta: 0.04
learning_rate: 5.0e-6
lr_scheduler_type: cosine
warmup_ratio: 0.1
adam_beta1: 0.9
adam_beta2: 0.99
weight_decay: 0.1
max_grad_norm: 0.1

precision: auto
gradient_checkpointing: true
num_train_epochs: 11
logging_steps: 50
save_steps: 500
