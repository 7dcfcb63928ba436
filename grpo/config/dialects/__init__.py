"""Other projects' configs, translated into this trainer's settings: TRL's and DeepSpeed's."""
