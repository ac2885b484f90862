"""The manual: its links, its generated page, and the commands that it shows."""

import json
import math
import os
import re
import shlex
from pathlib import Path

import pytest

from easy_context import cli
from tests import flags_page
from tests.evals.words import make_tokenizer, sentences
from tests.launching import Job
from tests.scripts import ROOT
from tests.tiny import make_model, metrics, run_record, write_documents

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]
GUIDES = [
    ROOT / f"docs/guides/{name}.md"
    for name in (
        "extending",
        "chats",
        "preferences",
        "rewards",
        "evaluating",
        "other-trainers",
        "small-machines",
    )
]
# What comes before one of our commands, and what the launcher is given.
PROGRAM = re.compile(
    r"(?:accelerate launch|torchrun|python)(?P<launcher>.*?) (?:-m easy_context|(?P<train>train\.py))|easy-context"
)
# Folders of these names stand in for the hub's models.
MODELS = [
    "HuggingFaceTB/SmolLM-135M",
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "meta-llama/Llama-2-7b-hf",
    "meta-llama/Meta-Llama-3-8B",
]
# These replace a command's sizes, and its dataset on the hub.
SMALL = {
    "--seq-length": "128",
    "--lengths": "256",
    "--max-train-tokens": "256",
    "--max-train-steps": "4",
    "--num-epochs": "1",
    "--global-batch-size": "2",
    "--dataset HuggingFaceFW": "books/",
}


def name_of(page):
    return str(page.relative_to(ROOT))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def commands(page):
    """Yields the launcher's arguments and ours, for each `easy-context` command in the page's shell blocks."""
    for block in re.findall(r"```bash\n(.*?)```", page.read_text(), re.DOTALL):
        for line in block.replace("\\\n", " ").splitlines():
            if program := PROGRAM.match(line):
                ours = shlex.split(line[program.end() :], comments=True)
                yield shlex.split(program["launcher"] or ""), ["train"] * bool(program["train"]) + ours


def write_named_files(page):
    """Writes the run files and records that the page shows, each under the last name that precedes it."""
    blocks = re.findall(
        r"`([\w.]+\.(?:yaml|jsonl))`[^`]*```(?:yaml|json)\n(.*?)```", page.read_text(), re.DOTALL
    )
    for name, content in blocks:
        Path(name).write_text(content)


def test_the_flags_page_is_current():
    assert flags_page.PAGE.read_text() == flags_page.render(), "Run: python -m tests.flags_page"


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_readme_lists_every_page():
    assert [name for name in map(name_of, PAGES[1:]) if f"({name})" not in README.read_text()] == []


def test_the_tests_that_the_manual_cites_exist():
    page = ROOT / "docs/concepts/repeatability.md"
    cited = re.findall(r"\[`(test_\w+)`\]\(([^)]+)\)", page.read_text())
    assert len(cited) >= 5
    assert [name for name, path in cited if f"def {name}(" not in (page.parent / path).read_text()] == []


def test_pages_that_the_code_names_exist():
    folders = ("easy_context", "benchmarks", "tests", "train_scripts")
    files = [
        file
        for name in folders
        for file in (ROOT / name).rglob("*")
        if file.suffix in (".py", ".sh", ".yaml")
    ]
    named = [(file, page) for file in files for page in re.findall(r"docs/[\w/]+\.md", file.read_text())]
    assert named and [(name_of(file), page) for file, page in named if not (ROOT / page).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_files_that_a_page_names_exist(page):
    folders = "|".join(path.name for path in (ROOT / "easy_context").iterdir() if path.is_dir())
    inside = re.findall(rf"`((?:{folders})/[\w/]+\.py)`", page.read_text())
    beside = re.findall(
        r"(?:tests|benchmarks|train_scripts|accelerate_configs)/[\w/.]*[\w/]", page.read_text()
    )
    paths = [*(f"easy_context/{path}" for path in inside), *beside]
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_flags_that_the_pages_name_exist():
    ours = set(re.findall(r"--[a-z][\w-]*", flags_page.render()))
    of_other_programs = {"--machine_rank", "--longest", "--optim", "--rate"}
    named = {flag for page in PAGES for flag in re.findall(r"`(--[a-z][\w-]*\w)[ `]", prose(page))}
    assert named - ours - of_other_programs == set()


def test_every_command_passes_its_launchers_parser_and_ours(tmp_path, monkeypatch):
    from accelerate.commands.launch import launch_command_parser
    from torch.distributed.run import get_args_parser

    monkeypatch.chdir(tmp_path)
    Path("output/books").mkdir(parents=True)  # the laptop's run writes this file
    Path("output/books/resolved.yaml").write_text("{model: m, dataset: d, output_dir: output/books}")
    shown = set()
    for page in PAGES:
        write_named_files(page)
        for launcher, arguments in commands(page):
            parser = launch_command_parser() if "--config_file" in launcher else get_args_parser()
            assert parser.parse_args([*launcher, "train.py"]).training_script == "train.py"
            cli.parse(arguments)
            shown.add(arguments[0])
    assert shown == set(cli.COMMANDS)


def shrunk(arguments):
    line = " ".join(arguments)
    for start, value in SMALL.items():
        line = re.sub(rf"{start}.*?(?= --|$)", f"{start.split()[0]} {value}", line)
    if "extension.yaml" in line:  # measuring its gates would take as long as all other commands
        line = line.removesuffix(" --dry-run")
        line += (
            " --dry-run --seq-length 256 --eval-short-context 64 --global-batch-size 2 --max-train-steps 1"
        )
    if arguments[0] == "extend":  # tests/extension runs it to its end
        line += " --dry-run"
    if arguments[0] in ("eval-needle", "search-rope"):
        line += " --samples 1"
    if arguments[0] == "train":  # CPUAdam takes minutes to build
        line += " --adam-kernel torch"
    return line


def write_stand_ins():
    tokenizer = make_tokenizer()
    for name in MODELS:
        tokenizer.save_pretrained(make_model(name, vocab_size=len(tokenizer)))
    for seed, name in enumerate(["books/a.txt", "books/b.txt", "held_out/c.txt"]):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(sentences(150, seed))
    pair = json.loads(Path("pairs.jsonl").read_text())  # enough pairs that 5% can be held out
    write_documents(Path("pairs.jsonl"), [pair | {"prompt": f"{n}?"} for n in range(40)])
    questions = [{"prompt": sentences(5) + f" {n}?", "completion": "rain"} for n in range(3)]
    write_documents(Path("questions.jsonl"), questions)


def run_in(folder, lines):
    os.chdir(folder)
    return [cli.main(arguments) for arguments in lines]


def test_the_guides_commands_run_in_order(tmp_path, monkeypatch):
    """All run on two processes, whatever their launcher. `eval-harness` is left out, as its tasks download data."""
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        for page in GUIDES:
            write_named_files(page)
        write_stand_ins()
    shown = [words for page in GUIDES for _, words in commands(page) if words[0] != "eval-harness"]
    lines = [line.split() for line in dict.fromkeys(map(shrunk, shown))]
    outcome = Job(2, run_in, tmp_path, lines, env={"HF_HUB_OFFLINE": 1}).wait()
    assert outcome.results == [[0] * len(lines)] * 2, outcome.output

    output = tmp_path / "output"
    runs = ["books", "streamed", "32k", "longer", "chat", "dpo", "grpo", "distilled", "trl", "nf4"]
    assert [run_record(output / run)["status"] for run in runs] == ["finished"] * len(runs)
    assert metrics(output / "books", "step") == [1, 2, 3, 4]
    assert metrics(output / "dpo", "loss")[0] == pytest.approx(math.log(2), abs=1e-4)
    written = ["books-3/config.json", "blend/config.json", "chat/adapter", "books/ppl/perplexity.png"]
    assert [name for name in [*written, "32k/needles/needle.png"] if not (output / name).exists()] == []
