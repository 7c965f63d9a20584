"""Job files, maps and sites as people type them, their limits, and the docs' list of keys."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from conduit_hpc import cli, config, sbatch, yaml_text
from conduit_hpc.planning import fabric, tables
from conduit_hpc.planning.job import Job, JobError, Section

ROOT = Path(__file__).parents[2]
JOB = """\
learners:
  run: agent:learner
tables:
  replay:
    capacity: 1000
    batch_size: 8
    fields: {obs: {dtype: float32}}
"""
MAP = config.find("perlmutter", folder="configs/fabrics").read_text()
SITE = "gpus: 2\ndirectives:\n  qos: long\n"
READERS = {
    "job": (JOB, lambda path: config.load(path)[0]),
    "map": (MAP, config.load_fabric),
    "site": (SITE, lambda path: config.load_model(sbatch.Site, path, "site", sbatch.SITES)),
}
FORMS = {
    "Notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "no last newline": lambda text: text.rstrip().encode(),
    "document marks": lambda text: f"---\n{text}...\n".encode(),
    "tabs between words": lambda text: (
        re.sub(r"(?m)^( *\w+): ", "\\1:\t", text).replace("\n", "\t# é\n").encode()
    ),
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    (folder := tmp_path / "mes données (2)").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(content, name="é x.yaml"):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(folder / name)

    return write


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", READERS)
def test_an_ordinary_form_gives_the_clean_files_result(write, kind, form):
    text, read = READERS[kind]
    assert read(write(FORMS[form](text))) == read(write(text))


@pytest.mark.parametrize("text", ["007", "1.10", "1e5", "0x10", "no", "On"])
def test_a_name_stays_as_it_was_typed(write, text):
    job, _ = config.load(write(JOB.replace("replay", text) + f"output: {text}"), [f"learners.run={text}"])
    assert (job.output, job.learners.run, list(job.tables)) == (text, text, [text])
    site = READERS["site"][1](write(f"directives: {{account: {text}}}\nenvironment: {{A: {text}}}"))
    assert (site.directives, site.environment) == ({"account": text}, {"A": text})
    typed = MAP.replace("name: perlmutter", f"name: {text}\n    hosts: [{text}]").replace("A100", text)
    (kind,) = config.load_fabric(write(typed)).node_types
    assert (kind.name, kind.hosts, kind.gpus[0].model) == (text, [text], text)


def test_flags_sizes_and_words_in_any_case(write):
    text = "resume: Yes\nschedule: {overlap: off, delivery: AUTO}\n"
    text += "placement: {reserve: 2gib, host_memory: 64 GB}"
    job, _ = config.load(write(JOB + text), ["params={lr: {1000: 0.1}, mode: on}", "learners.device=CPU"])
    assert (job.resume, job.schedule.overlap, job.schedule.delivery) == (True, False, "auto")
    assert (job.placement.reserve, job.placement.host_memory) == (2 << 30, 64 * 10**9)
    assert (job.params, job.learners.device) == ({"lr": {1000: 0.1}, "mode": True}, "cpu")
    assert config.load_fabric(write(MAP.replace("version: 1", "version: '1'"))).version == 1


def test_overrides_of_paths_and_of_short_forms(write):
    path = write(JOB + "    env: CartPole-v1\nfabric: frontier\nparams: {name: a}")
    job, _ = config.load(
        path, ["output = my runs/#1\r", "fabric=null", "tables.replay.env.disable_env_checker=on"]
    )
    assert (job.output, job.fabric) == ("my runs/#1", None)
    assert job.tables["replay"].env == {"id": "CartPole-v1", "disable_env_checker": True}
    with pytest.raises(JobError, match="inside a value that has none"):
        config.load(path, ["params.name.first=b"])


def test_only_a_field_that_is_there_can_be_removed(write):
    path = write(JOB + "    env: CartPole-v1")
    job, *_ = config.load_whole(path, ["tables.replay.fields.truncated=null"])
    assert list(job.tables["replay"].fields) == ["obs", "action", "reward", "next_obs", "terminated"]
    with pytest.raises(JobError, match=r"tables\.replay\.fields\.truncted: there is no such field"):
        config.load_whole(path, ["tables.replay.fields.truncted=null"])


def doubling(form):
    lines = [f"  a{n + 1}: &a{n + 1} {form.replace('@', f'*a{n}')}\n" for n in range(60)]
    return JOB + "params:\n  a0: &a0 {x: 1}\n" + "".join(lines)


WRONG = {
    "line 2: indent with spaces, not tabs": JOB.replace("  run", "\trun"),
    r"line 9: .* in 'trace: on'": JOB + "params: a\n  trace: on",
    r"line 8: there is a no-break space .*xa0": JOB + "params: {lr: 0.1\xa0}",
    "line 5: there is a no-break space .*capacity": JOB.replace("capacity: ", "capacity:\xa0"),
    "line 8: this is not UTF-8": (JOB + "output: é").encode("cp1252"),
    "'lr:3e-4' needs a colon and a space": JOB + "params: {lr:3e-4}",
    "write a number as 1_000": JOB + "params: {steps: 10,000}",
    "capacity: should be a whole number, not '1,000'": JOB.replace("1000", "1,000"),
    "capacity: should be a whole number, not empty": JOB.replace("1000", ""),
    "owners.timeout: should be a number, not 'yes'": JOB + "owners: {timeout: yes}",
    "placement.reserve: should be a size": JOB + "placement: {reserve: half}",
    "reserve: should be a size, as in 64GiB, not '25%'": JOB + "placement: {reserve: 25%}",
    "host_memory: should be a size, as in 64GiB, not '1,5GB'": JOB + "placement:\n  host_memory: 1,5GB",
    "capacity: should be less than or equal to 2147483647": JOB.replace("1000", "1e12"),
    "batch_size: should be less than or equal to 2147483647": JOB.replace("8", "1e12"),
    "seed: should be less than": JOB + f"seed: {2**128}",
    r"'Seed' \(did you mean seed": JOB + "Seed: 1",
    "does not go with its tag": JOB + "resume: !!bool perhaps",
    "output: there is no home folder '~no one'": JOB + "output: ~no one/runs",
    "output: a path cannot have the character NUL": JOB + 'output: "a\\0"',
    "actors.count: a job has at most 100,000 ranks": JOB + "actors: {count: 1e9, run: a.b}",
    r"at most 4\.0 MiB": JOB + "#" * yaml_text.MOST_BYTES,
    "at most 100 digits": JOB + "seed: 0x" + "f" * 10_000,
    "'params' is nested over 64 deep": JOB + "params: " + "[" * 65 + "]" * 65,
    "line 8: .*nest": JOB + "params: " + "[" * 10**6,
    "line 40: 'params' is nested over 64": doubling("[[@]]"),
    "undefined alias": JOB + "params: &loop {again: *loop}",
    "line 24: there are over 200,000 values": doubling("[@, @]"),
    "there are over 200,000 values, with": doubling("{<<: [@, @]}"),
    "over 200,000 values": JOB + f"params: {{a: &a {'x' * 10**6}, b: [{'*a, ' * 100}]}}",
}


@pytest.mark.parametrize("message", WRONG)
def test_every_command_refuses_a_wrong_job_file_in_one_short_line(write, capsys, message):
    path = write(WRONG[message])
    for command in (["launch"], ["plan", "--fabric=frontier"], ["sbatch", "--site=generic"]):
        assert cli.main([*command, path]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert re.search(message, line) and len(line.replace(path, "")) < 200


@pytest.mark.parametrize(
    "override", ["params." + "a." * 5000 + "b=1", "params.a=" + "[" * 65 + "]" * 65], ids=["key", "value"]
)
def test_an_override_has_the_files_limits(write, override):
    with pytest.raises(JobError, match="nested over 64 deep"):
        config.load(write(JOB), [override])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0-15,64-79", "0-99999,0-99999", "node_types.0: a node has at most 100,000 cores$"),
        ("0-15,64-79", "all", "numa.0.cores: should list cores, as in 0-7,16, not 'all'"),
        (
            "gpus:\n",
            "gpus:\n" + "      - {model: A, memory: 1GB}\n" * 125,
            "gpus: List should have at most 128",
        ),
        ("[gpu2, gpu3]", "[gpu2, cpu]", "between.1: should be host, gpuN"),
        (
            "{gather: {bandwidth: 32e9}}",
            "{gater: {bandwidth: 32e9}}",
            "links.2.paths.gater: should be 'gather'",
        ),
    ],
    ids=["many cores", "cores", "many GPUs", "end", "path"],
)
def test_a_wrong_map_is_refused_by_its_key(write, old, new, message):
    with pytest.raises(JobError, match=message):
        config.load_fabric(write(MAP.replace(old, new)))


@pytest.mark.parametrize("arguments", ["plan dqn_cartpole --nodes=1000000000", "probe --timeout=-1"])
def test_an_absurd_option_is_refused(capsys, arguments):
    with pytest.raises(SystemExit):
        cli.main(arguments.split())
    assert "expected a" in capsys.readouterr().err


def test_a_site_has_its_own_time_limit_and_its_map_beside_it(write, capsys):
    write(MAP, "ours.yaml")
    site = write("fabric: ours.yaml\ndirectives: {time: 12:00:00}", "site.yaml")
    for options, limit in [([site], "12:00:00"), ([site, "--time=5"], "5"), (["generic"], "2:00:00")]:
        assert cli.main(["sbatch", write(JOB), "--site", *options]) == 0
        assert re.findall("--time=(.*)", capsys.readouterr().out) == [limit]


@pytest.mark.parametrize("override", ["tables.replay.sampler=prioritised", "learners.run=null"])
def test_a_job_that_cannot_start_gets_no_script(write, capsys, override):
    assert cli.main(["sbatch", write(JOB), override, "--site=generic"]) == 2
    assert override.partition("=")[0] in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "unneeded"),
    [
        ("--help", "pydantic yaml numpy"),
        ("launch dqn_cartpole sead=1", "numpy conduit_hpc.planning.fabric"),
        ("plan dqn_cartpole", "numpy"),
        ("sbatch dqn_cartpole --site=generic fabric=absent", "numpy"),
        ("inspect tests/job/version_1", "torch yaml"),
    ],
)
def test_a_command_loads_only_what_it_needs(arguments, unneeded):
    command = [sys.executable, "-X", "importtime", "-m", "conduit_hpc.cli", *arguments.split()]
    loaded = re.findall(
        r"\| +(\S+)\n", subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stderr
    )
    assert "argparse" in loaded and not set(unneeded.split()) & set(loaded)


def keys_of(model, prefix=""):
    for name, field in model.model_fields.items():
        for path in ([name], [name, "NAME"]):
            inner = yaml_text.kind_within(model, *path)
            if isinstance(inner, type) and issubclass(inner, Section):
                yield from keys_of(inner, f"{prefix}{'.'.join(path)}.")
                break
        else:
            yield prefix + name, field


def test_the_docs_list_every_key_with_its_default_and_every_limit():
    page = (ROOT / "docs/jobs.md").read_text().partition("## The job file")[2].partition("\n## ")[0]
    listed = dict(re.findall(r"^\| `([\w.]+)` \| (.*?) \|", page, re.MULTILINE))
    rules = tables.SAMPLERS | tables.LIMITERS | tables.VIEWS
    keys = dict(keys_of(Job))
    assert listed.keys() == keys.keys() | rules.keys()
    for key, field in keys.items():
        if field.is_required():
            assert listed[key] == "required", key
        elif field.default not in (None, {}) and key != "output":
            assert yaml.safe_load(listed[key].strip("`")) == field.default, key
    for kind, rule in rules.items():
        written = dict(re.findall(r"`(\w+)(?:: (.*?))?`", listed[kind]))
        assert {key: float(text) if text else dataclasses.MISSING for key, text in written.items()} == {
            field.name: field.default for field in dataclasses.fields(rule)
        }
    limits = [yaml_text.MOST_BYTES >> 20, yaml_text.MOST_DEPTH, yaml_text.MOST_VALUES, config.MOST_RANKS]
    assert all(f"| {limit:,}" in page for limit in limits)
    maps = (ROOT / "docs/placement.md").read_text()
    assert all(
        f"{limit:,}" in maps.split() for limit in (fabric.MOST_GPUS, fabric.MOST_PARTS, fabric.MOST_CORES)
    )
