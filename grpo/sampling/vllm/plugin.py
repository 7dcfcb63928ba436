"""What vLLM's own processes import by name: the worker extension, its transfer engine, and a middleware."""

from typing import Any

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from vllm import envs
from vllm.distributed.weight_transfer import WeightTransferEngine, WeightTransferEngineFactory
from vllm.model_executor.model_loader import reload

from grpo.errors import first_line
from grpo.sampling.vllm.api_key import is_admitted
from grpo.sampling.vllm.engine import TRANSFER_BACKEND
from grpo.sampling.vllm.link import Manifest, Meeting
from grpo.sampling.vllm.worker import Receiver, WorkerExtension

__all__ = ["EveryRouteNeedsTheKey", "WorkerExtension"]


class TransferEngine(Receiver, WeightTransferEngine):
    """Receives the trainer's weights. vLLM's own engines lack gloo, and wait for ever if they lose their trainer."""

    init_info_cls = Meeting
    update_info_cls = Manifest

    @property
    def worker_index(self) -> int:
        parallel = self.parallel_config
        return parallel.data_parallel_index * parallel.world_size + parallel.rank

    def start_weight_update(self) -> None:
        super().start_weight_update()
        # Later releases of vLLM have `start_reload`.
        start_reload = getattr(reload, "start_reload", reload.initialize_layerwise_reload)
        start_reload(self.model)

    def finish_weight_update(self) -> None:
        super().finish_weight_update()
        try:
            if hasattr(reload, "finish_reload"):
                reload.finish_reload(self.model, self.model_config, self.device)
            else:
                reload.finalize_layerwise_reload(self.model, self.model_config)
        except Exception as error:  # vLLM would refuse every later update
            self.error = self.error or first_line(error)


class EveryRouteNeedsTheKey:
    """A middleware that asks for the API key. vLLM's own guards the routes that sample, but not those that run code."""

    def __init__(self, app: Any) -> None:
        self.app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan" or self._is_admitted(scope):
            await self.app(scope, receive, send)
        else:
            await JSONResponse({"error": "Unauthorized"}, status_code=401)(scope, receive, send)

    def _is_admitted(self, scope: dict[str, Any]) -> bool:
        keys = scope["app"].state.args.api_key or [envs.VLLM_API_KEY]
        return is_admitted(scope["path"], Headers(scope=scope).get("Authorization"), keys)


WeightTransferEngineFactory.register_engine(TRANSFER_BACKEND, TransferEngine)
