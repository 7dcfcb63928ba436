"""A script in the shape of one for TRL 0.14, with nothing changed but its import. Run as: script.py MODEL FOLDER"""

import gc
import json
import os
import sys

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from grpo import GRPOConfig, GRPOTrainer

name, folder = sys.argv[1:3]
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float16)
tokenizer = AutoTokenizer.from_pretrained(name)
rows = Dataset.from_list([{"lyric": f"la {n}", "target": "ab" * n} for n in range(1, 5)])
dataset = rows.map(lambda row: {"prompt": [{"role": "user", "content": row["lyric"]}], "answer": row["target"]})


def overlap_reward(prompts, completions, answer, **kwargs):
    drawn = [set(tokenizer.encode(completion[0]["content"])) for completion in completions]
    return [len(own & set(tokenizer.encode(text))) + len(own) / 10 for own, text in zip(drawn, answer, strict=True)]


args = GRPOConfig(
    output_dir=f"{folder}/outputs", run_name="lyrics", use_vllm=False, learning_rate=5e-4, adam_beta1=0.9,
    adam_beta2=0.99, weight_decay=0.1, warmup_ratio=0.1, lr_scheduler_type="cosine", logging_steps=50, fp16=True,
    per_device_train_batch_size=2, gradient_accumulation_steps=2, num_generations=4, max_prompt_length=64,
    max_completion_length=8, num_train_epochs=11, save_steps=500, max_grad_norm=0.1, report_to="none",
    beta=0.04, log_on_each_node=False, deepspeed=f"{folder}/ds_config.json",
)  # fmt: skip
trainer = GRPOTrainer(
    model=model, processing_class=tokenizer, reward_funcs=[overlap_reward], args=args, train_dataset=dataset
)
for epoch in range(2):
    trainer.args.num_train_epochs = 1
    trainer.train()
    inputs = tokenizer("la 1", return_tensors="pt").to(model.device)
    output = model.generate(**inputs, max_new_tokens=4, do_sample=False)
    logits = model(output).logits
    held = sum(type(thing).__name__ in ("LanguageModel", "DeepSpeedEngine") for thing in gc.get_objects())
    record = {"ids": output.tolist(), "logits": logits.tolist(), "held": held, "step": trainer.state.global_step}
    with open(f"{folder}/epoch-{epoch}-rank-{os.environ.get('RANK', 0)}.json", "w") as file:
        json.dump(record | {"attention": model.config._attn_implementation}, file)
trainer.save_model(f"{folder}/saved")
