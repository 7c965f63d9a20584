"""Many tests in one launch.

A subclass of `Suite` is a layout of ranks. Its `on_ranks` tests run in turn on every actor and learner
of one job, each on tables of its own, and pytest then reports each one's outcome.
"""

import importlib
import inspect
import json
import pickle
import time
import traceback

import pytest
from job_harness import LAUNCH, Launch, mpiexec, save, write_job
from table.helpers import fields, numbers_in, rows

PATIENCE = 40  # seconds
PROPORTIONAL = {"kind": "prioritized", "alpha": 1, "beta": 1, "eps": 0}


def table(capacity, sampler="uniform", batch_size=8, width=3, **more):
    return {
        "capacity": capacity,
        "sampler": sampler,
        "batch_size": batch_size,
        "fields": fields(width),
        **more,
    }


def on_ranks(*tables):
    """The test is called with a `Client` and its tables. After a `yield`, the actors have returned."""

    def decorate(scenario):
        def test(self, job):
            outcomes = job.wait_for(*(f"{scenario.__name__}.{name}" for name in self.clients()))
            assert not any(outcomes), "\n".join(filter(None, outcomes))

        test.scenario, test.tables, test.__doc__ = scenario, tables, scenario.__doc__
        return test

    return decorate


def apart(test):
    """Moves a test to a second job: it takes thousands of rounds, and every table adds to each round."""
    test.is_apart = True
    return test


def _is_apart(test):
    return hasattr(test, "is_apart")


class Suite:
    actors = learners = owners = 1

    def __init_subclass__(cls):
        cls.pytestmark, cls._jobs = [pytest.mark.xdist_group(cls.__name__)], {}

    def settings(self):
        """More keys for the job file. Those under `every_table` go to each table."""
        return {}

    def launcher(self):
        """The mpiexec, and what it needs in its environment."""
        return mpiexec(), {}

    def clients(self):
        return [f"actor{n}" for n in range(self.actors)] + [f"learner{n}" for n in range(self.learners)]

    def scenarios(self, is_apart):
        tests = inspect.getmembers(type(self), lambda test: hasattr(test, "scenario"))
        return {name: test for name, test in tests if _is_apart(test) == is_apart}

    @pytest.fixture
    def job(self, request, device, tmp_path_factory):
        if (is_apart := _is_apart(request.function)) not in self._jobs:
            self._jobs[is_apart] = self._run(is_apart, device, tmp_path_factory)
        return self._jobs[is_apart]

    @classmethod
    def _run(cls, is_apart, device, tmp_path_factory):
        suite, folder = cls(), tmp_path_factory.mktemp(cls.__name__)
        (command, env), settings = suite.launcher(), suite.settings()
        every_table = settings.pop("every_table", {})
        path = write_job(
            folder,
            device,
            actor=play,
            learner=play,
            actors=cls.actors,
            learners=cls.learners,
            owners=cls.owners,
            tables={
                f"{name}{n}": table | every_table
                for name, test in suite.scenarios(is_apart).items()
                for n, table in enumerate(test.tables)
            },
            keyed={"rows": None, "small": {"memory": "2MiB"}},
            params={"suite": [cls.__module__, cls.__name__, is_apart], "device": device, "rate": 3e-4},
            **settings,
        )
        job = Launch([command, "-n", cls.actors + cls.learners + cls.owners, *LAUNCH, path], folder, env)
        try:
            job.wait()
        except pytest.fail.Exception as overdue:  # The tests that did finish still count.
            print(overdue)
        finally:
            job.kill()
        return job

    def test_the_job_ends_cleanly(self, job):
        assert job.succeed().process.returncode == 0

    @staticmethod
    def traffic(job, test, key, table=0):
        """One figure of a test's table, for each owner."""
        owners = json.loads((job.output / "traffic.json").read_text())[f"{test}{table}"]
        return [owner[key] for owner in owners]


class Abandoned(Exception):
    """The test has failed on another client."""


class Client:
    """One actor or learner in one test. Clients meet through files, apart from all that is under test."""

    def __init__(self, plane, suite, test):
        self.plane, self.suite, self.is_learner = plane, suite, plane.role == "learner"
        self.index = plane.rank + suite.actors * self.is_learner  # Actors come first.
        self.everyone = range(suite.actors + suite.learners)
        self.is_first, self.is_last = self.index == 0, self.index == self.everyone[-1]
        self.folder, self._meetings = plane.output / test, 0
        self.folder.mkdir(exist_ok=True)

    def until(self, ready):
        deadline = time.monotonic() + PATIENCE
        while not ready():
            if (self.folder / "failed").exists():
                raise Abandoned
            assert time.monotonic() < deadline
            time.sleep(0.003)

    def share(self, value=None):
        """Every client's value, once all have come."""
        self._meetings += 1
        mine = self.folder / f"{self.index}.part"
        mine.write_bytes(pickle.dumps(value))
        mine.rename(self.folder / f"{self._meetings}.{self.index}")
        paths = [self.folder / f"{self._meetings}.{index}" for index in self.everyone]
        self.until(lambda: all(path.exists() for path in paths))
        return [pickle.loads(path.read_bytes()) for path in paths]

    def among_learners(self, value):
        return self.share(value)[-self.suite.learners :]

    def pool(self, values):
        return [value for part in self.share(list(values)) for value in part]

    def settle(self, table):
        """Afterwards, every client sees all that any has done."""
        for _ in range(2):
            table.flush(timeout=PATIENCE)
            self.share()

    def fill(self, table, numbers, priorities=None, width=3):
        """The first client alone writes these rows."""
        if self.is_first:
            table.extend(rows(numbers, width), priorities, timeout=PATIENCE)
        self.settle(table)

    def batches(self, table, steps):
        """An actor gets none."""
        return (table.sample(timeout=PATIENCE) for _ in range(steps * self.is_learner))

    def numbers(self, table, steps):
        return [number for batch in self.batches(table, steps) for number in numbers_in(batch)]

    def labels(self, table, steps, attribute):
        """The one value of a batch attribute that all learners saw for each row, by number."""
        pairs = set()
        for batch in self.batches(table, steps):
            pairs |= set(zip(numbers_in(batch), getattr(batch, attribute).tolist(), strict=True))
        pairs = set(self.pool(pairs))
        assert len(dict(pairs)) == len(pairs)
        return dict(sorted(pairs))


def _steps(me, test, tables):
    if (rest := test.scenario(me, *tables)) is not None:
        for _ in rest:
            me.share()
            yield
    me.share()


def _advance(me, name, steps):
    """True if the test has more to do."""
    outcome = ""
    try:
        for _ in steps:
            if me.is_learner:
                return True
            break
    except Abandoned:
        outcome = "stopped by a failure elsewhere"
    except (Exception, pytest.fail.Exception) as error:
        (me.folder / "failed").touch()
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        values = next((frame.f_locals for frame in frames if frame.f_code.co_name == name), {})
        outcome = f"{me.plane.role} {me.plane.rank}: {traceback.format_exc()}"
        outcome += "".join(f"  {key} = {value!r:.300}\n" for key, value in values.items())
    save(me.plane, name, outcome)
    return False


def play(plane):
    """The function of every actor and learner."""
    module, name, is_apart = plane.params["suite"]
    suite, unfinished = getattr(importlib.import_module(module), name)(), []
    for name, test in suite.scenarios(is_apart).items():
        me = Client(plane, suite, name)
        steps = _steps(me, test, [plane.table(f"{name}{n}") for n in range(len(test.tables))])
        if _advance(me, name, steps):
            unfinished.append((me, name, steps))
    for me, name, steps in unfinished:
        me.everyone = me.everyone[suite.actors :]
        _advance(me, name, steps)
