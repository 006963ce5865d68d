"""The audit log, and the commands around it and the store."""

import asyncio
import codecs
import hashlib
import json
import stat
from contextlib import suppress
from datetime import UTC, datetime

import pytest
from pydantic_ai import Agent

from agent_utilities import (
    Audit,
    BudgetExceeded,
    ConfigurationError,
    Credential,
    ExecutionBudget,
    ScopeDenied,
    current_run,
    run_graph,
    run_graph_sync,
)
from tests.helpers import PRICES, Chain, audit_of, chain, command, done, fan, output, turns
from tests.site import API, DROP, Page, Remote

pytestmark = pytest.mark.anyio


def gist(records):
    return [" ".join(filter(None, (it["channel"], it["outcome"], it["reason"]))) for it in records]


class TestRecords:
    async def test_each_decision_comes_before_its_call_and_its_outcome_after(self, store):
        seen_by_the_server = []

        def page(hit):
            seen_by_the_server.extend(gist(audit_of(current_run(), store)))
            return Page(201)

        async def pay() -> None:
            with suppress(ScopeDenied):
                await current_run().http.get("https://elsewhere.test/")
            async with current_run().spend("build", max_usd=2) as hold:
                await current_run().http.post(API)
                hold.settle(1.5)

        agent = Agent(turns(("pay", {}), ("pay", {})).model, tools=[pay], model_settings={"max_tokens": 300})
        gateway = Remote(page).gateway(approve=[API], approver=lambda request: True)
        result = await Chain(agent, store, gateway=gateway, prices=PRICES).run(max_tool_calls=1)
        records = audit_of(result, store)
        assert gist(records) == [
            *("run allowed", "step allowed", "model allowed", "model ok", "tool allowed", "http denied ScopeDenied"),
            *("spend allowed", "approval asked", "approval approved", "write allowed", "http allowed", "http answered"),
            *("write done", "spend ok", "tool ok", "model allowed", "model ok", "tool denied tool_calls"),
            *("model denied tool_calls", "step failed tool_calls", "run budget_exceeded tool_calls"),
        ]
        assert seen_by_the_server == gist(records)[:11]
        assert [it["seq"] for it in records] == list(range(1, 22))
        assert {it["run_id"] for it in records} == {result.metadata.run_id}
        assert records[-1]["hash"] == result.metadata.audit_head

        denied, held, sent, answered, settled = (records[index] for index in (5, 6, 10, 11, 13))
        assert denied["phase"] == "decision"
        assert denied["destination"] == "out_of_scope"
        assert sent["destination"] == "scoped"
        assert answered["phase"] == "outcome"
        assert answered["operation"] == sent["operation"]
        assert answered["code"] == 201
        assert held["reserved_usd"] == "2"
        assert held["run_reserved_usd"] == "2"
        assert held["remaining"]["cost_usd"] == "7.98"
        assert settled["settled_usd"] == "1.5"
        assert settled["run_settled_usd"] == "1.52"
        assert settled["name"] == "build"
        assert sent["remaining"]["side_effects"] == 9
        assert sent["step_id"] == "main"
        assert 599_990 <= sent["remaining"]["duration_ms"] + sent["elapsed_ms"] <= 600_010
        assert datetime.fromisoformat(sent["time"]) < datetime.now(UTC)

    async def test_they_hold_nothing_that_was_said_or_sent(self, store):
        async def call(note: str) -> None:
            with suppress(Exception):
                await current_run().approve("SECRET summary")
            with suppress(ScopeDenied):
                await current_run().http.get("https://SECRET.test/SECRET?q=SECRET")
            await current_run().poll(f"{API}/SECRET", operation="tell them the SECRET now", until=lambda it: True)
            await current_run().http.post(f"{API}/SECRET?q=SECRET", json="SECRET")
            raise RuntimeError("SECRET error")

        model = turns(("the user's SECRET", {}), ("call", {"note": "SECRET"}))
        credential = Credential(url=API, params={"key": "SECRET-key"})
        gateway = Remote(Page(body=b"SECRET")).gateway(credentials={"api": credential})
        result = await run_graph(Agent(model.model, tools=[call]), "SECRET", store=store, gateway=gateway)
        records = audit_of(result, store)
        assert "secret" not in json.dumps(records).lower()
        [write, _] = [it for it in records if it["channel"] == "write"]
        assert write["digest"] == hashlib.sha256(b'"SECRET"').hexdigest()

    async def test_what_the_deadline_cuts_off_has_an_outcome_too(self, store, test_is_over):
        def hang(ctx):
            with current_run().spend("build", max_usd=2):
                test_is_over.wait()

        records = audit_of(await Chain(hang, store).run(max_duration_seconds=1), store)
        assert gist(records)[3:] == ["spend interrupted", "step interrupted", "run budget_exceeded duration"]
        spend, _, run = records[3:]
        assert spend["estimated_usd"] == run["run_settled_usd"] == "2"

    async def test_a_loop_of_denials_is_counted_and_does_not_fill_the_disk(self, store):
        async def insist(ctx):
            for _ in range(600):
                with suppress(ScopeDenied):
                    await current_run().http.get(API)
                with suppress(BudgetExceeded):
                    await current_run().spend("it", max_usd=11).__aenter__()

        records = audit_of(await run_graph(insist, "go", store=store), store)
        assert len(records) == 1_004
        assert records[-1]["denials_left_out"] == 200

    async def test_a_resumed_run_names_the_old_head_its_reason_and_its_decisions(self, store):
        runs = Chain(lambda ctx: current_run().http.post(API).text, store, gateway=Remote(DROP, Page()).gateway())
        first = await runs.run()
        old = audit_of(first, store)
        runs.options["reason"] = "Checked with billing"
        start, decision, *_ = audit_of(await runs.resume("resend"), store)
        assert start["previous_head"] == first.metadata.audit_head
        assert start["reason"] == "Checked with billing"
        assert decision["operation"] == "write-1"
        assert decision["outcome"] == "resend"
        assert audit_of(first, store) == old


class TestTheHook:
    async def test_gets_committed_heads_as_the_run_goes_and_the_last(self, store):
        heads, got_one = [], asyncio.Event()

        async def ship(run_id, seq, head):
            heads.append((run_id, seq, head))
            got_one.set()

        async def wait(ctx):
            await got_one.wait()

        result = await run_graph(wait, "go", store=store, audit=Audit(on_head=ship))
        records = [(it["run_id"], it["seq"], it["hash"]) for it in audit_of(result, store)]
        assert heads[-1] == records[-1]
        assert heads == [it for it in records if it in heads]
        assert len(heads) > 1

    async def test_that_fails_or_hangs_stops_nothing(self, store, caplog, test_is_over):
        for hook in (lambda *_: 1 / 0, lambda *_: test_is_over.wait()):
            budget = ExecutionBudget(max_duration_seconds=1)
            result = await run_graph(done, "go", store=store, budget=budget, audit=Audit(on_head=hook))
            assert output(result) == "done"
        assert "on_head failed" in caplog.text
        assert "did not return in time" in caplog.text


@pytest.fixture
def exported(store):
    """The lines of a log of eight records, and its head."""
    result = run_graph_sync(fan(done, 3), "go", store=store)
    lines = command("audit", "export", result.metadata.run_id, "--store", store).stdout.splitlines()
    return lines, result.metadata.audit_head


@pytest.fixture
def verify(tmp_path):
    def verify(lines, *options):
        data = lines if isinstance(lines, bytes) else "\n".join(lines).encode()
        (tmp_path / "log.jsonl").write_bytes(data)
        ran = command("audit", "verify", tmp_path / "log.jsonl", *options)
        return ran.exit_code, ran.output

    return verify


def rehashed(record):
    """By the documented rule."""
    body = {name: it for name, it in record.items() if name != "hash"}
    return body | {"hash": hashlib.sha256(json.dumps(body, sort_keys=True, separators=(",", ":")).encode()).hexdigest()}


class TestVerifying:
    @pytest.mark.parametrize(
        "save",
        [
            lambda lines: "\n".join(lines).encode(),
            lambda lines: codecs.BOM_UTF8 + "\r\n".join([*lines, "", ""]).encode(),
            lambda lines: "\r".join(lines).encode(),
            lambda lines: "\r\n".join(lines).encode("utf-16"),
            lambda lines: "\n".join(json.dumps(rehashed(json.loads(it))) for it in lines).encode(),
        ],
    )
    def test_an_export_holds_however_it_was_saved(self, exported, verify, save):
        lines, head = exported
        code, _ = verify(save(lines), "--head", head.upper())
        assert code == 0

    @pytest.mark.parametrize("index", range(8))
    def test_any_record_that_is_edited_removed_repeated_or_moved_is_named(self, exported, verify, index):
        lines, head = exported
        before, line, after = lines[:index], lines[index], lines[index + 1 :]
        for tampered, number in (
            ([*before, line.replace('"settled_usd":"0"', '"settled_usd":"1"'), *after], index + 1),
            ([*before, line.replace("{", '{"outcome":"denied",', 1), *after], index + 1),
            ([*before, line[:40], *after], index + 1),
            ([*before, *after], index + 1),
            ([*before, *after[:1], line, *after[1:]] if after else [line, *before], index + 1 if after else 1),
            ([*before, line, line, *after], index + 2),
            ([*before, json.dumps(rehashed(json.loads(line) | {"name": "x"})), *after], min(index + 2, 8)),
        ):
            code, said = verify(tampered, "--head", head)
            assert code == 1
            assert said.split()[:3] == ["Error:", "Record", str(number)]

    def test_only_a_head_shows_that_the_end_was_cut_off(self, exported, verify):
        lines, head = exported
        code, said = verify(lines[:5])
        assert code == 0
        assert "does not reach the run's end" in said
        code, _ = verify(lines[:5], "--head", head)
        assert code == 1

    def test_an_earlier_head_vouches_for_its_part(self, exported, verify):
        lines, _ = exported
        third_hash = json.loads(lines[2])["hash"]
        code, said = verify(lines, "--head", third_hash)
        assert code == 0
        assert "first 3 only" in said

    def test_nothing_can_be_added_after_the_end(self, exported, verify):
        lines, head = exported
        added = json.dumps(rehashed(json.loads(lines[-1]) | {"seq": 9, "prev": head}))
        code, said = verify([*lines, added], "--head", head)
        assert code == 1
        assert said == "Error: Record 9 (line 9) comes after the run's end.\n"

    @pytest.mark.parametrize("data", [b"", b"\xff\xfe\x00", b"[1]", b"[" * 100_000, b'{"seq": 1}'], ids=range(5))
    def test_what_is_no_log_fails(self, verify, data):
        code, _ = verify(data)
        assert code == 1

    def test_so_does_a_missing_file_or_an_empty_head(self, exported, verify, tmp_path):
        assert command("audit", "verify", tmp_path / "none").exit_code == 1
        lines, _ = exported
        code, _ = verify(lines, "--head", "")
        assert code == 1


class TestSealing:
    @pytest.fixture
    def keys(self, tmp_path):
        assert command("audit", "keygen", tmp_path / "audit").exit_code == 0
        return tmp_path / "audit.key", tmp_path / "audit.pub"

    async def test_only_the_recipient_reads_and_anyone_verifies(self, store, keys, tmp_path):
        private, public = keys
        as_saved = "\ufeff" + public.read_text().replace("\n", "\r\n")
        runs = Chain(chain(a=done, b=done), store, audit=Audit(public_key=as_saved))
        await runs.run(max_node_transitions=1)
        del runs.options["audit"]
        result = await runs.resume()
        log = command("audit", "export", result.metadata.run_id, "--store", store).stdout
        fields = {name for record in audit_of(result, store) for name in record}
        assert fields == {"run_id", "seq", "prev", "hash", "sealed", "last"}
        assert command("audit", "verify", "-", "--head", result.metadata.audit_head, input=log).exit_code == 0

        read = command("audit", "read", "-", "--key", private, input=log)
        assert gist(map(json.loads, read.stdout.splitlines())) == ["run allowed", "step allowed", "step ok", "run ok"]
        command("audit", "keygen", tmp_path / "other")
        for options, code, message in (
            ((), 2, "is sealed"),
            (("--key", public), 2, "not a private key"),
            (("--key", tmp_path / "other.key"), 1, "Record 1 was not sealed to this key"),
        ):
            refused = command("audit", "read", "-", *options, input=log)
            assert refused.exit_code == code
            assert message in refused.stderr
            assert refused.stdout == ""

    def test_the_private_key_is_private_and_never_overwritten(self, keys):
        private, before = keys[0], keys[0].read_bytes()
        assert command("audit", "keygen", private.with_suffix("")).exit_code == 2
        assert private.read_bytes() == before
        assert stat.S_IMODE(private.stat().st_mode) == 0o600

    def test_what_is_no_public_key_is_refused_and_not_shown(self, keys):
        for given, message in ((keys[0].read_text(), "it is a private key"), ("audit.pub", "the text of a public key")):
            with pytest.raises(ConfigurationError, match=message) as refusal:
                Audit(public_key=given)
            assert "BEGIN" not in str(refusal.value)


class TestRunsCommands:
    @pytest.fixture
    def ids(self, store):
        runs = Chain(chain(a=lambda ctx: "\x1b[2J[bold]kept", b=done), store)
        first = asyncio.run(runs.run("Count \x1b[31mthem, password=hunter22", max_node_transitions=1))
        runs.options["reason"] = "More room"
        return first.metadata.run_id, asyncio.run(runs.resume()).metadata.run_id

    def test_list_has_the_newest_first_with_whole_ids(self, store, ids):
        older_id, newer_id = ids
        listed = command("runs", "list", "--store", store).stdout
        _, newer, older = (line.split() for line in listed.splitlines())
        assert newer[0] == newer_id
        assert older[0] == older_id
        assert older[3:6] == ["budget_exceeded", "$0.00", newer_id]
        assert "\x1b" not in listed
        assert "hunter22" not in listed
        [only] = json.loads(command("runs", "list", "--store", store, "--limit", 1, "--json").stdout)
        assert only["resumed_from"] == older_id
        assert only["state"] == "ok"

    def test_show(self, store, ids):
        first, second = (command("runs", "show", id, "--store", store).stdout for id in ids)
        for text in ("budget_exceeded", f"Resumed as: {ids[1]}", "[bold]kept", "Handoff"):
            assert text in first
        for text in ("Reason: More room", "Total of the chain", "Audit head"):
            assert text in second
        assert "\x1b" not in first + second
        shown = json.loads(command("runs", "show", ids[1], "--store", store, "--json").stdout)
        assert shown["results"]["output"] == "done"

    def test_a_chain_is_deleted_only_whole(self, store, ids):
        refused = command("runs", "delete", ids[1], "--store", store)
        assert refused.exit_code == 2
        assert "--chain" in refused.stderr
        deleted = command("runs", "delete", ids[1], "--store", store, "--chain")
        deleted_ids = deleted.stdout.split()[1::2]
        assert deleted_ids == list(ids)
        for words in (("runs", "show"), ("runs", "delete"), ("audit", "export")):
            assert "has no run" in command(*words, ids[0], "--store", store).stderr

    def test_a_live_run_is_not_deleted(self, store):
        result = run_graph_sync(
            lambda ctx: command("runs", "delete", "1", "--store", store).stderr, "go", store=store, run_id="1"
        )
        assert "still running" in output(result)
