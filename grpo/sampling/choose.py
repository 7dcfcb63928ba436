"""Find the backend that a run's settings ask for."""

from grpo.config.recipe import Config
from grpo.errors import InputError
from grpo.sampling.backend import Backend
from grpo.sampling.builtin.backend import BuiltinBackend
from grpo.sampling.vllm.backend import ColocatedBackend, ServerBackend
from grpo.specs import Spec, is_built_in


def backend_for(config: Config) -> Backend:
    if config.sampler is not None:
        return _own_backend(config)
    if config.use_vllm:
        return ServerBackend(config) if config.uses_server else ColocatedBackend(config)
    return BuiltinBackend(config)


def _own_backend(config: Config) -> Backend:
    spec = Spec.of(config.sampler)
    backend = None if is_built_in(config.sampler) else spec.load()
    if not (isinstance(backend, type) and issubclass(backend, Backend)):
        raise InputError(
            f"The sampler '{spec.name}' is no subclass of Backend. Name one as file.py:Class, or leave sampler out "
            "for the built-in one, or set use_vllm."
        )
    try:
        return backend(config, **spec.arguments or {})
    except TypeError as error:
        raise InputError(f"Cannot make the sampler '{spec.name}': {error}") from None
