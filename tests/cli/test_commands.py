"""`run` and `resume`, piped and on a terminal."""

import json
import os
import re
import select
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from agent_utilities import ExecutionBudget, load_run_sync, load_setup, run_graph_sync
from tests.helpers import command

CODE = """
    import asyncio, os, pathlib
    from agent_utilities import *

    def note(ctx):
        print("noise")
        os.write(1, b"as from a subprocess")
        with open("notes", "a") as file:
            file.write(ctx.task)
        return ctx.task

    async def mail(ctx):
        await current_run().approve("Mail it", details={"to": "all\\x1b[2J\\u202e"})
        return "sent"

    async def order(ctx):
        return 2 * await current_run().ask("How many\\x1b[2J?", int)

    async def wait(ctx):
        pathlib.Path("waiting").touch()
        while not pathlib.Path("go-on").exists():
            await asyncio.sleep(0.02)
        return "waited"

    def shout(ctx):
        return "\\x1b]0;title\\x07[bold]é\\u00a0👩\\u200d💻\\r\\n\\tnext\\x9b2J"

    def fail(ctx):
        raise ValueError("no \\x1b[31mtable")

    def echo(ctx):
        return {"asked": ctx.query}

    def then(last):
        steps = [Step(id="a", specialist="note", task="a"), Step(id="b", specialist="last", task="b", needs=["a"])]
        return AgentGraph({"note": note, "last": last}, Plan(steps=steps))

    notes, mails, waits = then(note), then(mail), then(wait)
    capped = Setup(notes, budget=ExecutionBudget(max_node_transitions=1, max_cost_usd=2))
    number = 3
"""


@pytest.fixture(autouse=True)
def code(write):
    write("jobs.py", CODE)


def offered(name, text):
    """The command that an ending prints, as a shell would split it."""
    [line] = re.findall(rf"{name}: (.*)", text)
    words = shlex.split(line)
    return words[words.index(name.lower()) :]


@pytest.mark.parametrize("target", ["jobs.py:notes", "jobs:notes"])
def test_piped_the_answer_alone_goes_to_standard_output(target):
    ended = command("run", target, "go")
    assert ended.exit_code == 0
    assert ended.stdout == "b\n"
    assert "noise" in ended.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_data_is_printed_as_json_and_the_query_can_be_piped(encoding):
    ended = command("run", "jobs:echo", "-", input="Où? §€".encode(encoding))
    assert json.loads(ended.stdout) == {"asked": "Où? §€"}


@pytest.mark.parametrize("query", ["Où?", "§€"])
def test_valid_utf_8_is_never_taken_for_another_encoding(query):
    ended = command("run", "jobs:echo", "-", input=query.encode())
    assert json.loads(ended.stdout) == {"asked": query}


def test_json_is_the_whole_result_whatever_the_outcome():
    ended = command("run", "jobs:capped", "go", "--json", "--run-id", "r")
    assert ended.exit_code == 3
    assert json.loads(ended.stdout)["results"]["partial_results"] == {"a": "a"}
    shown = command("runs", "show", "r", "--json")
    assert json.loads(shown.stdout) == json.loads(ended.stdout)


def test_control_characters_do_nothing_and_the_rest_of_an_answer_is_kept():
    assert command("run", "jobs:shout", "go").stdout == "]0;title[bold]é\u00a0👩\u200d💻\n\tnext2J\n"
    whole = command("run", "jobs:shout", "go", "--json").stdout
    assert whole.strip().isprintable()
    assert json.loads(whole)["results"]["output"].startswith("\x1b]0")
    failed = command("run", "jobs:fail", "go")
    assert failed.exit_code == 1
    assert "\x1b" not in failed.stderr
    assert "Traceback" not in failed.stderr


NOISY = """
    import atexit, logging, threading, warnings

    logging.basicConfig(level=logging.INFO)

    def fail(text):
        raise RuntimeError(text)

    class Dropped(str):
        def __del__(self):
            fail(self)

    def job(ctx):
        logging.getLogger("own").info("log %s", ctx.query)
        warnings.warn(f"warning {ctx.query}")
        thread = threading.Thread(target=fail, args=[f"thread {ctx.query}"])
        thread.start()
        thread.join()
        Dropped(f"destructor {ctx.query}")
        atexit.register(logging.error, "exit %s", ctx.query)
        fail(f"step {ctx.query}")
"""


def test_logs_warnings_and_tracebacks_have_no_control_codes_and_no_secrets(write):
    query = "\x1b]0;title\x07\x9b2J\r https://hooks.chat.test/in/FAKE0123456789secret"
    words = [sys.executable, "-m", "agent_utilities", "--verbose", "run", write("noisy.py", NOISY) + ":job", query]
    printed = subprocess.run(words, capture_output=True, timeout=60).stderr.decode()
    assert printed.replace("\n", "").isprintable()
    assert "FAKE" not in printed
    for source in ("log", "warning", "thread", "destructor", "exit", "step"):
        assert f"{source} ]0;title2J https://hooks.chat.test/in/***\n" in printed


@pytest.mark.parametrize("flags", [[], ["--store", "my runs.db"]])
def test_a_stop_prints_the_command_that_resumes_it_from_any_folder(flags, tmp_path, monkeypatch):
    stopped = command("run", "jobs.py:capped", "go", *flags)
    assert stopped.exit_code == 3
    assert stopped.stdout == ""
    assert offered("Resume", stopped.stderr)[2:4] == ["--max-node-transitions", "2"]

    monkeypatch.chdir(tmp_path.parent)
    resumed = command(*offered("Resume", stopped.stderr))
    assert resumed.exit_code == 0
    assert resumed.stdout == "b\n"
    assert (tmp_path / "notes").read_text() == "ab"
    again = command(*offered("Resume", stopped.stderr))
    assert again.exit_code == 2
    assert "already resumed" in again.stderr


def caps_of(run_id):
    return json.loads(command("runs", "show", run_id, "--json").stdout)["handoff"]["remaining"]


@pytest.mark.parametrize("name", ExecutionBudget.model_fields)
def test_each_cap_has_a_flag(name):
    for given, left in (("7", pytest.approx(7, abs=2)), ("none", None)):
        ended = command("run", "jobs:fail", "go", "--json", f"--{name.replace('_', '-')}", given)
        cap = json.loads(ended.stdout)["handoff"]["remaining"][name]
        assert (cap and float(cap)) == left


def test_a_resume_keeps_earlier_flags_and_heeds_the_file_as_it_is_now(write):
    text = "planner: {steps: [{id: a, specialist: s, task: t}]}\nspecialists: {s: {function: jobs:fail}}\nbudget: "
    write("g.yaml", text + "{max_cost_usd: 5, max_tool_calls: 9}")
    command("run", "g.yaml", "go", "--max-cost-usd", "0.05", "--run-id", "first")
    write("g.yaml", text + "{max_cost_usd: 5, max_tool_calls: 3}")
    command("resume", "first", "--max-side-effects", "1", "--run-id", "second")
    caps = caps_of("second")
    assert caps["max_cost_usd"] == "0.05"
    assert caps["max_tool_calls"] == 3
    assert caps["max_side_effects"] == 1


def test_a_resume_does_not_quietly_fall_back_to_a_files_default(write, monkeypatch):
    text = "planner: {steps: [{id: a, specialist: s, task: t}]}\nspecialists: {s: {function: '${JOB:-jobs:note}'}}"
    monkeypatch.setenv("JOB", "jobs:fail")
    command("run", write("g.yaml", text), "go", "--run-id", "r")
    monkeypatch.delenv("JOB")
    refused = command("resume", "r")
    assert refused.exit_code == 2
    assert "had JOB set" in refused.stderr
    monkeypatch.setenv("JOB", "")
    assert command("resume", "r").stdout == "t\n"


def test_a_charge_that_was_assumed_is_not_called_spent(write):
    write("buy.py", "from agent_utilities import *\ndef buy(ctx):\n    with current_run().spend('x', max_usd=2): pass")
    ended = command("run", "buy:buy", "go", "--run-id", "r")
    assert "spent up to $2.00 ($2.00 of it assumed" in ended.stderr
    assert "$2.00 of it assumed" in command("report", "r", "-o", "-").stdout
    assert "1 run(s) were charged the worst case" in command("runs", "stats").stdout


def test_a_request_that_is_too_large_is_resumed_with_a_higher_limit(write):
    write("chat.py", "from pydantic_ai import Agent\nagent = Agent('test')")
    stopped = command("run", "chat:agent", "word " * 2_000, "--per-request-input-tokens-limit", "100")
    assert stopped.exit_code == 3
    assert command(*offered("Resume", stopped.stderr)).exit_code == 0


def test_a_run_that_a_program_stored_needs_its_target_and_keeps_its_caps(store):
    budget = ExecutionBudget(max_node_transitions=0, max_cost_usd=1)
    run_graph_sync(load_setup("jobs:mails").graph, "go", budget=budget, store=store, run_id="r")
    refused = command("resume", "r", "--store", store)
    assert refused.exit_code == 2
    assert "--target" in refused.stderr
    ended = command("resume", "r", "--store", store, "--target", "jobs:mails", "--max-node-transitions", 2, "--json")
    assert json.loads(ended.stdout)["handoff"]["remaining"]["max_cost_usd"] == "1"


def test_piped_an_approval_is_left_pending_and_decided_by_a_flag():
    waiting = command("run", "jobs:mails", "go", input="yes\n")
    words = offered("Resume", waiting.stderr)
    assert waiting.exit_code == 4
    assert words[2:] == ["--decide", "approval-1=DECISION"]
    unread = command(*words)
    assert unread.exit_code == 2
    assert "'approve' or 'refuse'" in unread.stderr
    assert command(*words[:3], "approval-1=approve").stdout == "sent\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run jobs.py go", "as in jobs.py:graph"),
        ("run absent.yaml go", "absent.yaml could not be read: No such file"),
        ("run absent.py:graph go", "There is no file"),
        ("run absent:graph go", "There is no module 'absent'"),
        ("run jobs:note_s go", "jobs has no note_s. Did you mean notes?"),
        ("run jobs:number go", "jobs:number cannot be run: its type is int"),
        ("run jobs: go", "Write module:name"),
        ("run broken.py:graph go", "broken.py could not be imported (broken.py, line 2): ZeroDivisionError"),
        ("run unfinished:graph go", "SyntaxError"),
        ("run jobs:notes ' '", "QUERY is empty"),
        ("run jobs:notes go --max-cost-usd lots", "--max-cost-usd: it should be a number"),
        ("run jobs:notes go --max-cost-usd nan", "--max-cost-usd: it should be a finite number"),
        ("run jobs:notes go --max-cost-usd ''", "--max-cost-usd: it should be a number"),
        ("run jobs:notes go --max-tool-calls -1", "--max-tool-calls: it should be greater than or equal to 0"),
        ("run jobs:notes go --store jobs.py", "it is not a store"),
        ("resume r", "No run has been stored in"),
        ("report r", "No run has been stored in"),
        ("serve jobs:notes --host 192.0.2.1", "Set AGENT_UTILITIES_TOKEN"),
        ("serve jobs:notes --token ''", "The token must be"),
        ("serve keyless:agent --port 0", "OPENAI_API_KEY"),
    ],
)
def test_misuse_is_one_message(write, words, message):
    write("broken.py", "\n\nx = 1\n1 / 0")
    write("unfinished.py", "graph = (")
    write("keyless.py", "from pydantic_ai import Agent\nagent = Agent('openai:gpt-4o', defer_model_check=True)")
    ended = command(*shlex.split(words))
    [line] = ended.stderr.splitlines()
    assert ended.exit_code == 2
    assert ended.stdout == ""
    assert not Path("notes").exists()
    assert message in line


def test_help_imports_no_heavy_library():
    words = [sys.executable, "-X", "importtime", "-m", "agent_utilities", "run", "--help"]
    ended = subprocess.run(words, capture_output=True, text=True, check=True, timeout=60)
    assert "--max-cost-usd" in ended.stdout
    imported = set(re.findall(r"\| +(\w+)$", ended.stderr, re.MULTILINE))
    assert not {"pydantic_ai", "httpx2", "opentelemetry", "jinja2"} & imported


class Terminal:
    def __init__(self, *words):
        self._ours, theirs = os.openpty()
        self.shown, environment = "", os.environ | {"TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1"}
        words = [sys.executable, "-m", "agent_utilities", *words]
        self.process = subprocess.Popen(words, stdin=theirs, stderr=theirs, stdout=subprocess.PIPE, env=environment)
        os.close(theirs)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()
        os.close(self._ours)

    def wait_for(self, pattern):
        given_up_at = time.monotonic() + 30
        while not re.search(pattern, re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", self.shown)):
            assert time.monotonic() < given_up_at, self.shown
            if select.select([self._ours], [], [], 0.1)[0]:
                self.shown += os.read(self._ours, 65_536).decode(errors="replace")

    def type(self, text):
        os.write(self._ours, text.encode())

    def ending(self):
        self.wait_for("Report: ")
        return self.process.wait(30), self.process.stdout.read().decode()


on_a_terminal = pytest.mark.skipif(sys.platform == "win32", reason="It has no pseudo-terminals.")


@on_a_terminal
def test_on_a_terminal_steps_and_gauges_are_shown_and_approvals_asked():
    with Terminal("run", "jobs:mails", "go") as terminal:
        terminal.type("y\n")  # Before the question, so it must not count.
        terminal.wait_for(r"(?s)all\\u001b\[2J\\u202e.*Approve\?")
        terminal.type("perhaps\n")
        terminal.wait_for(r"(?s)perhaps.*Approve\?")
        terminal.type("yes\n")
        assert terminal.ending() == (0, "sent\n")
        terminal.wait_for(r"(?s)✓ b +sent.*node transitions +━+─+ +2 of 50")
        assert "\x1b[2J" not in terminal.shown


@on_a_terminal
def test_on_a_terminal_a_question_is_asked_until_its_answer_has_the_right_type():
    with Terminal("run", "jobs:order", "go") as terminal:
        terminal.wait_for(r"(?s)How many.*Your answer")
        terminal.type("a few\n")
        terminal.wait_for(r"(?s)a few.*is not of type.*Your answer")
        terminal.type("4\n")
        assert terminal.ending() == (0, "8\n")
        assert "\x1b[2J" not in terminal.shown


def test_a_question_is_answered_by_the_command_that_the_stop_prints():
    stopped = command("run", "jobs:order", "go")
    assert stopped.exit_code == 4
    words = " ".join(offered("Resume", stopped.stderr))
    assert command(*words.replace("VALUE", "many").split()).exit_code == 2
    assert command(*words.replace("VALUE", "4").split(), "--decided-by", "desk-4").stdout == "8\n"


@on_a_terminal
def test_the_deadline_ends_a_question_that_nobody_answers():
    with Terminal("run", "jobs:mail", "go", "--max-duration-seconds", "1") as terminal:
        assert terminal.ending() == (3, "")
        terminal.wait_for("--decide approval-1=DECISION")


@on_a_terminal
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_keeps_the_work(store, ending):
    with Terminal("run", "jobs:waits", "go", "--store", str(store), "--run-id", "r") as terminal:
        terminal.wait_for(r"✓ a")
        terminal.process.send_signal(ending)
        assert terminal.ending() == (1, "")
        terminal.wait_for("resume r --store")
    assert load_run_sync("r", store=store).metadata.outcome == "cancelled"
    Path("go-on").touch()
    assert command("resume", "r", "--store", store).stdout == "waited\n"
    assert Path("notes").read_text() == "a"
