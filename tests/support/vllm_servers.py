"""Servers on loopback: a stand-in that answers as `grpo serve` does, and the real one."""

import json
import math
import os
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from grpo.runtime.hardware import DTYPES
from grpo.sampling.builtin.draw import draw_tokens
from grpo.sampling.vllm.api_key import is_admitted, server_key
from grpo.sampling.vllm.link import Manifest, Meeting
from grpo.sampling.vllm.server import served_name
from grpo.sampling.vllm.worker import Receiver, WorkerExtension
from grpo.types import SamplingParams
from tests.support.launch import ROOT, free_port, wait_until

# What a CPU build of vLLM needs in order to share a small machine.
CPU_ENVIRONMENT = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
WIDE_HEADS = {"hidden_size": 128, "initializer_range": 0.05}  # vLLM's kernels take no head narrower than 32


def prepare_for_a_cpu_engine():
    os.environ.update(CPU_ENVIRONMENT, VLLM_HOST_IP="127.0.0.1")


def engines(*kinds):
    """Runs a test with each of these as its `engine`. All but the stand-in need vLLM."""
    cases = [pytest.param(kind, marks=[] if kind == "stand-in" else [pytest.mark.vllm]) for kind in kinds]
    return pytest.mark.parametrize("engine", cases, indirect=True)


class Worker(WorkerExtension):
    """Random, untied weights in transformers' model, under the real extension."""

    def __init__(self, folder, precision):
        config = AutoConfig.from_pretrained(folder, tie_word_embeddings=False)
        self.lm = AutoModelForCausalLM.from_config(config, dtype=DTYPES[precision]).eval().requires_grad_(False)
        self.named_modules, self.named_parameters = self.lm.named_modules, self.lm.named_parameters
        self.tokens, self.weight_transfer_engine = 0, (receiver := Receiver())
        receiver.model, receiver.device, receiver.worker_index = self, torch.device("cpu"), 0
        self.finish_weight_update = receiver.finish_weight_update

    def get_model(self):
        return self

    def compute_logits(self, token_ids):
        return self.lm(torch.tensor([token_ids])).logits[:, -1]

    def reload_weights(self, weights_iterator):
        for name, tensor in weights_iterator:
            self.lm.get_parameter(name).copy_(tensor)

    def load_weights(self, weights):
        self.reload_weights(weights)

    def sample(self, body):
        params = SamplingParams(
            (), body["temperature"], body.get("top_k", 0), body.get("top_p", 1.0), min_p=body.get("min_p", 0)
        )
        generator, token_ids, logprobs = torch.Generator().manual_seed(body.get("seed", 0)), [], []
        while len(token_ids) < body["max_tokens"] and not set(token_ids) & set(body.get("stop_token_ids", ())):
            logits = self.compute_logits(body["prompt"] + token_ids).float()
            drawn = draw_tokens(logits, torch.rand(1, generator=generator, dtype=torch.float64), params)[0]
            token_ids += body.get("allowed_token_ids") or drawn.tolist()
            logprobs.append(logits.log_softmax(-1)[0, token_ids[-1]].item())
        return token_ids, [value if math.isfinite(value) else None for value in logprobs]


class Refusal(Exception):
    """Raised by `on_request`, with the HTTP status to answer. None cuts the connection."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer({})

    def do_POST(self):
        self.answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def answer(self, body):
        stand_in = self.server.stand_in
        try:
            if not is_admitted(self.path, self.headers["Authorization"], [stand_in.key]):
                raise Refusal(401)
            stand_in.on_request(self.path, body, self.headers)
            status, text = 200, stand_in.answer(self.path, body)
        except Refusal as refusal:
            status, text = refusal.args[0], json.dumps({"error": {"message": "refused by the test"}})
        if status is not None:
            with suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Type", "text/event-stream" if text.startswith("data:") else "text/plain")
                self.end_headers()
                self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class Listener(ThreadingHTTPServer):
    request_queue_size = 1024


class Server:
    def __init__(self, model, precision="fp32"):
        self.model, self.precision, self.port = model, precision, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.flags = ["--use_vllm", "--vllm_mode", "server", "--vllm_server_base_url", self.url]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()


class StandIn(Server):
    """Tests inject faults through `on_request`, which sees each request before it is answered."""

    def __init__(self, model, precision="fp32"):
        super().__init__(model, precision)
        name = served_name(json.loads((Path(model) / "config.json").read_text()), precision)
        self.card, self.lock = {"id": name, "root": model, "max_model_len": 2048}, threading.Lock()
        self.on_request, self.is_running = lambda path, body, headers: None, threading.Event()
        self.seconds_for = lambda body: 0  # that a completion takes, not counting pauses

    def start(self):
        self.forget()
        self.key = server_key("127.0.0.1", self.port)
        self.listener = Listener(("127.0.0.1", self.port), Handler)
        self.listener.stand_in = self
        threading.Thread(target=self.listener.serve_forever, args=[0.02], daemon=True).start()

    def forget(self):
        """As after a restart that nobody saw."""
        self.worker = Worker(self.model, self.precision)
        self.is_running.set()

    def kill(self):
        self.listener.shutdown()
        self.listener.server_close()
        self.worker.weight_transfer_engine.shutdown()

    def control(self, path, body):
        receiver = self.worker.weight_transfer_engine
        if path == "/start_weight_update" and (receiver.is_loading or self.is_running.is_set()):
            raise Refusal(500)  # vLLM refuses a second update, and crashes if it samples during one
        routes = {
            "/v1/models": lambda: {"data": [self.card]},
            "/get_world_size": lambda: {"world_size": 1},
            "/collective_rpc": lambda: {"results": [getattr(self.worker, body["method"])(*body["args"])]},
            "/pause?mode=keep&clear_cache=false": self.is_running.clear,
            "/resume": self.is_running.set,
            "/init_weight_transfer_engine": lambda: receiver.init_transfer_engine(Meeting(**body["init_info"])),
            "/start_weight_update": receiver.start_weight_update,
            "/update_weights": lambda: receiver.receive_weights(Manifest(**body["update_info"])),
            "/finish_weight_update": receiver.finish_weight_update,
        }
        if path not in routes:
            raise Refusal(404)
        return routes[path]()

    def complete(self, body):
        while self.is_running.wait():
            with self.lock:
                if self.is_running.is_set():
                    token_ids, logprobs = self.worker.sample(body)
                    self.worker.tokens += len(token_ids)
                    break
        left = self.seconds_for(body)
        while left > 0 and self.is_running.wait():
            start = time.monotonic()
            time.sleep(min(left, 0.1))
            left -= time.monotonic() - start
        return token_ids, logprobs

    def answer(self, path, body):
        if path == "/metrics":
            return f'vllm:generation_tokens_total{{engine="0"}} {self.worker.tokens}\n'
        if path != "/v1/completions":
            with self.lock:
                return json.dumps(self.control(path, body))
        if body["model"] != self.card["id"]:
            raise Refusal(404)
        token_ids, logprobs = self.complete(body)
        reason = "stop" if token_ids[-1] in body.get("stop_token_ids", ()) else "length"
        parts = [(slice(0, 1), None), (slice(1, None), reason)] if token_ids[1:] else [(slice(None), reason)]
        choices = [
            {"token_ids": token_ids[part], "logprobs": {"token_logprobs": logprobs[part]}, "finish_reason": reason}
            for part, reason in parts
        ]
        return "".join(f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices) + "data: [DONE]\n\n"


class RealServer(Server):
    def start(self):
        command = [sys.executable, "-m", "grpo", "serve", "--model", self.model, "--port", str(self.port)]
        command += ["--precision", self.precision, "--enforce-eager", "--max-model-len", "1024"]
        self.process = subprocess.Popen(command, env=os.environ | CPU_ENVIRONMENT | {"OMP_NUM_THREADS": "1"}, cwd=ROOT)

        def listens():
            assert self.process.poll() is None, "the server has ended"
            with suppress(OSError), urllib.request.urlopen(f"{self.url}/health", timeout=1):
                return True

        try:
            wait_until(listens, timeout=300)
        except BaseException:
            self.kill()
            raise

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            for process in [*psutil.Process(self.process.pid).children(recursive=True), self.process]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()
