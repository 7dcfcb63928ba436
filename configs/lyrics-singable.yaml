# Translations that fit the source's tune: its syllable counts and rhyme scheme stand in the prompt and in the reward.
model: Qwen/Qwen2.5-3B-Instruct
output_dir: runs/lyrics-singable
data: lyrics.jsonl
prepare: lyrics_singable
eval_fraction: 0.1
rewards: [lyric_quality]
metrics: [lyric_metrics]

prompts_per_step: 16
max_completion_length: 384
learning_rate: 5.0e-6
lr_scheduler_type: cosine
warmup_ratio: 0.1
gradient_checkpointing: true
num_train_epochs: 3
