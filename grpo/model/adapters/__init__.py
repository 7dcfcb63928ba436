"""LoRA and QLoRA, through peft and bitsandbytes."""
