"""`GRPOTrainer.evaluate`: sample and score rows outside a run."""

import sys
from functools import partial

from grpo.config.commands import UsesAModel
from grpo.config.recipe import Config
from grpo.console import Console
from grpo.data.dataset import Table
from grpo.distributed.world import World
from grpo.inference.model import LoadedModel
from grpo.rollout.environments import Environments
from grpo.rollout.episodes import RolloutSpec
from grpo.rollout.rewards import Scorer
from grpo.training.metrics import episode_metrics, logged_metrics, reward_metrics, with_more_metrics
from grpo.types import EVALUATION_STREAM, Group, Score


def mean_rewards(config: Config, world: World, step: int) -> dict[str, Score]:
    """Of `config.model` on all of `config.data`. Each rank loads the model, and takes its share of the rows."""
    console = Console(sys.stdout, silent=world.rank > 0)
    options = UsesAModel(**config.model_dump(include={"precision", "trust_remote_code", "cuda_graphs"}))
    model = world.together(
        lambda: LoadedModel(config.model, World(world.device), console, options, revision=config.model_revision)
    )
    environments = world.together(lambda: Environments(config) if config.is_multi_turn else None)
    model.prompt_as(dict(config), environments)
    table = world.together(lambda: Table(config.data, config, model.prompts, console.say))
    params = model.prompts.sampling_params(config.temperature, config.top_k, config.top_p, config.min_p)
    spec = RolloutSpec(
        config.num_generations_eval, config.max_completion_length, (config.seed, EVALUATION_STREAM), params
    )
    examples = {index: table[index] for index in world.shard(range(len(table)))}

    def sample_and_score() -> list[Group]:
        own_rewards = environments.reward_names if environments else []
        scorer = Scorer(config.rewards, config.reward_weights, model.files.tokenizer, config, own_rewards)
        return model.complete(examples, spec, partial(scorer.score, step=step)) if examples else []

    rollouts = world.merge([group.rollouts for group in world.together(sample_and_score)])
    groups = [Group(table[index], own) for index, own in enumerate(rollouts)]
    return with_more_metrics(reward_metrics(groups) | episode_metrics(groups), logged_metrics(groups))
