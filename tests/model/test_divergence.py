import random

import pytest
import torch
from trl.trainer.distillation_trainer import _chunked_divergence_loss

from grpo.model import head
from grpo.model.architecture import LogitTransform
from grpo.model.divergence import Logits, reverse_kl


def random_logits(rng, vocabulary, temperature):
    width = rng.choice([4, 9])
    bias = torch.randn(vocabulary, requires_grad=True) if rng.random() < 0.5 else None
    transform = LogitTransform(rng.choice([1.0, 0.5]), rng.choice([None, 3.0]))
    tensors = (torch.randn(shape, requires_grad=True) for shape in ((7, width), (vocabulary, width)))
    return Logits(*tensors, bias, transform.at_temperature(temperature)), transform


def gradients(loss, student):
    return torch.autograd.grad(loss, [tensor for tensor in student[:3] if tensor is not None])


def plain(logits, vocabulary):
    values = (logits.hidden @ logits.weight.T + (0 if logits.bias is None else logits.bias)) * logits.transform.scale
    cap = logits.transform.softcap
    return (cap * (values / cap).tanh() if cap else values)[:, :vocabulary].log_softmax(1)


@pytest.mark.parametrize("seed", range(30))
def test_the_chunked_kl_is_the_plain_one_and_trls(seed, monkeypatch):
    monkeypatch.setattr(head, "CPU_CHUNK_LOGITS", 1)
    rng = random.Random(seed)
    torch.manual_seed(seed)
    temperature, sizes = rng.choice([1.0, 0.6]), [rng.choice([600, 600, 700]) for _ in range(2)]
    (student, ours), (teacher, theirs) = (random_logits(rng, size, temperature) for size in sizes)
    own, target = (plain(logits, min(sizes)) for logits in (student, teacher))
    expected, kl, weights = (own.exp() * (own - target)).sum(1), reverse_kl(student, teacher), torch.rand(7)
    torch.testing.assert_close(kl, expected, atol=1e-4, rtol=1e-4)
    found = gradients(kl @ weights, student)
    torch.testing.assert_close(found, gradients(expected @ weights, student), atol=1e-4, rtol=1e-3)

    loss, *_ = _chunked_divergence_loss(
        student.hidden[None], teacher.hidden[None], student.weight, teacher.weight, torch.ones(1, 7), 1.0, None,
        student.bias, teacher.bias, ours.scale, theirs.scale, ours.softcap, theirs.softcap, temperature, min(sizes),
    )  # fmt: skip
    mean = reverse_kl(student, teacher).mean()
    torch.testing.assert_close(
        (mean, *gradients(mean, student)), (loss, *gradients(loss, student)), atol=1e-4, rtol=1e-3
    )
