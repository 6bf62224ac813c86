"""One arm of `bench serve`: a process that holds a vLLM engine, and runs loads when asked."""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NamedTuple

from moetune.bench.seeded_model import start_engine, text_part
from moetune.errors import MoetuneError

_EXIT_WAIT_S = 10


class Load(NamedTuple):
    name: str
    requests: int
    prompt_tokens: int
    new_tokens: int

    @property
    def counted_tokens(self) -> int:
        """The tokens that it generates; for prefill, those that it reads."""
        return self.requests * (self.prompt_tokens if self.new_tokens == 1 else self.new_tokens)


class Arm:
    """The benchmark's side. The process imports vLLM at once, and starts its engine when asked."""

    def __init__(self, name: str, plugin: str | None, log: Path) -> None:
        self.name, self.log = name, log
        environment = {key: text for key, text in os.environ.items() if key != "MOETUNE_PLUGIN"}
        if plugin is not None:
            environment["MOETUNE_PLUGIN"] = plugin
        self._connection, theirs = Pipe()
        with theirs, log.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that the engine's workers can be stopped with it
            )

    def send(self, request: object) -> None:
        try:
            self._connection.send(request)
        except OSError:
            raise self._failure() from None

    def receive(self) -> Any:
        # A worker that outlives the process may keep its end of the pipe open.
        while not self._connection.poll(0.5):
            if self._process.poll() is not None:
                raise self._failure()
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            raise self._failure() from None

    def close(self) -> None:
        if self._connection.closed:
            return
        self._connection.close()
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_WAIT_S)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _failure(self) -> MoetuneError:
        self.close()
        lines = self.log.read_text("utf-8", errors="replace").splitlines()
        # The worker's error comes first and names the cause. The front end's only points to it.
        cause = next((line for line in lines if "ERROR" in line and "Error: " in line), None)
        cause = cause or next((line for line in reversed(lines) if "Error: " in line), "no error")
        return MoetuneError(f"the {self.name} engine stopped ({cause.strip()}); see {self.log}")


def _run(engine: Any, load: Load, vocabulary: int) -> tuple[float, list[int]]:
    """The seconds that the load took, and each request's first token."""
    from vllm import SamplingParams

    draw = random.Random(load.name)
    prompts = [
        {"prompt_token_ids": draw.choices(range(vocabulary), k=load.prompt_tokens)}
        for _ in range(load.requests)
    ]
    greedy = SamplingParams(
        temperature=0, max_tokens=load.new_tokens, ignore_eos=True, detokenize=False
    )
    # Unless it is paused, the worker starts on the first request, and the batches differ by chance.
    engine.sleep(level=0, mode="keep")
    started = time.perf_counter()
    engine.enqueue(prompts, greedy, use_tqdm=False)
    engine.wake_up(tags=["scheduling"])
    results = engine.wait_for_completion(use_tqdm=False)
    seconds = time.perf_counter() - started
    generated = [result.outputs[0].token_ids for result in results]
    if [len(tokens) for tokens in generated] != [load.new_tokens] * load.requests:
        raise MoetuneError(f"{load.name} did not generate all its tokens")
    return seconds, [tokens[0] for tokens in generated]


def _answer(connection: Connection, folder: Path) -> None:
    from vllm import LLM  # noqa: F401  # the slow import, before the clock starts

    config, options = connection.recv()
    started = time.perf_counter()
    engine = start_engine(config, folder, **options)
    start_up_s = time.perf_counter() - started
    connection.send({"start_up_s": start_up_s, **engine.collective_rpc("moetune_facts")[0]})
    while True:
        connection.send(_run(engine, Load(*connection.recv()), text_part(config)["vocab_size"]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as model_folder, suppress(EOFError):
        _answer(Connection(int(sys.argv[1])), Path(model_folder))
