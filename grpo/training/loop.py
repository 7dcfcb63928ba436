"""The GRPO loop."""

from grpo.checkpoint.save import Checkpointer
from grpo.config.recipe import Config
from grpo.objective.schedule import learning_rate
from grpo.reporting.dispatch import Callbacks
from grpo.rollout.collector import Collector
from grpo.training.batches import to_samples
from grpo.training.evaluation import Evaluator
from grpo.training.learner import Learner
from grpo.training.metrics import step_result
from grpo.types import TrainState


def train(
    state: TrainState,
    config: Config,
    total_steps: int,
    collector: Collector,
    learner: Learner,
    evaluator: Evaluator,
    checkpoints: Checkpointer,
    callbacks: Callbacks,
) -> None:
    evaluator.run_if_due(state)
    while state.step < total_steps and not callbacks.stop_requested:
        batch = collector.next_batch(state)
        stats = learner.step(to_samples(batch.groups, config), learning_rate(config, state.step, total_steps))
        state.finish_step(batch, stats)
        callbacks.on_step_end(step_result(state.step, batch, stats))
        evaluator.run_if_due(state)
        checkpoints.save_if_due(state, requested=callbacks.take_save_request())
