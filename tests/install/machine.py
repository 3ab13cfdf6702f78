"""A machine with whatever engines a test names, and a build for it. Its workers start no process."""

from agent.host import usage
from agent.install import runtimes
from agent.ipc.frames import Frame, Reply
from agent.ipc.workers import Proof
from agent.pool.launch import WorkerOptions
from agent.pool.worker import Worker
from model_contracts.build import CACHE_FOLDER, FORMAT, Build, Case, Export, Findings, write_build
from model_contracts.config import Acceptance
from model_contracts.engines import ENGINES, Timing
from model_contracts.release import Samples

# In the place of a time: the worker gets no time on a CPU.
STARVES = object()


class ScriptedWorker:
    def __init__(self, engine, options, thorough):
        self.engine = engine
        self.options = options
        self.thorough = thorough
        self.running = False

    def submit(self, request, tensors, done):
        done(Frame(Reply(), {}))

    async def stop(self):
        self.running = False


class Machine:
    def __init__(self, folder, monkeypatch):
        self.folder = folder
        self.worker_options = WorkerOptions(1, folder.parent)
        self.workers = []
        self.engines = {}
        self.cores = 1
        monkeypatch.setattr(Worker, "start", self._start)
        monkeypatch.setattr(usage, "cores", lambda: self.cores)
        monkeypatch.setattr(runtimes, "absence", lambda engine: None if engine in self.engines else "It is absent.")
        monkeypatch.setattr(runtimes, "is_installed", lambda module: True)

    def has(self, engines, cores=1):
        """Each engine's milliseconds for a call, or its fault; or a dict of those, by thread count or by priority."""
        self.engines = engines
        self.cores = cores
        exports = []
        for name in dict.fromkeys(ENGINES[engine].export for engine in engines):
            (self.folder / name).mkdir(parents=True)
            was_timed = name == "tensorflow" and not isinstance(engines[name], Exception)
            exports.append(Export(name, timing=_timing(1, engines[name]) if was_timed else None))
        if "tensorflow" not in engines:
            exports.append(Export("tensorflow"))
        for hint in filter(None, (ENGINES[engine].hint for engine in engines)):
            (self.folder / "litert" / hint.replace("*", "0")).touch()
        cases = (Case("the samples", Samples("serve", ())),)
        write_build(self.folder, Build(FORMAT, (), {"serve": Findings()}, tuple(exports), cases, Acceptance()))

    def started(self):
        return [(worker.engine, worker.thorough) for worker in self.workers]

    def running(self):
        return [worker for worker in self.workers if worker.running]

    async def _start(self, folder, engine, options, *, thorough):
        worker = ScriptedWorker(engine, options, thorough)
        self.workers.append(worker)
        if ENGINES[engine].compiles:
            (folder / CACHE_FOLDER / engine).mkdir(parents=True, exist_ok=True)
        outcome = self.engines[engine]
        if isinstance(outcome, dict):
            outcome = outcome.get(options.priority) or outcome[options.threads]
        if outcome is STARVES:
            assert options.may_starve, "It would wait for ever."
            raise usage.Starved
        if isinstance(outcome, Exception):
            raise outcome
        worker.proof = Proof(engine, 1e-6 if thorough else 0, None, _timing(options.threads, outcome), 1 << 20)
        worker.running = True
        return worker


def _timing(threads, milliseconds):
    return Timing(threads, milliseconds / 1000, threads * milliseconds / 1000)
