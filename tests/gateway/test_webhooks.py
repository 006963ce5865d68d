"""Secrets in the paths of URLs. Every request ends at a mock transport."""

import logging

import httpx2
import pytest
from pydantic_ai import Agent

from agent_utilities import (
    ConfigurationError,
    Gateway,
    GatewayError,
    Retry,
    current_run,
    list_runs,
    load_run,
    run_graph,
    stream_graph,
)
from tests.databases import in_sqlite, sql
from tests.helpers import Chain, command, in_a_step, output, pending, turns

pytestmark = pytest.mark.anyio

SECRET = "FAKE0123456789abcdefFAKE"
HOOK = f"https://hooks.chat.test/in/{SECRET}"
UUID = "0a1b2c3d-0000-4000-8000-00000000fa4e"


def answering(status, seen=None, **scopes):
    def answer(request):
        (seen if seen is not None else []).append(str(request.url))
        return httpx2.Response(status, text=f"This is {request.url}.")

    return Gateway(**scopes, transport=httpx2.MockTransport(answer))


async def as_recorded(text):
    def note(text: str):
        return "noted"

    result = await run_graph(Agent(turns(("note", {"text": text})).model, tools=[note]), "go")
    return result.tool_calls[0].args["text"]


@pytest.mark.parametrize(
    ("url", "secret"),
    [
        ("https://hooks.slack.com/services/T0AAAAAAA/B0BBBBBBB/{}", SECRET),
        ("https://hooks.slack.com/triggers/T0AAAAAAA/1234567890123/{}", "fa4e" * 8),
        ("Max retries exceeded with url: /services/T0AAAAAAA/B0BBBBBBB/{} (refused)", SECRET),
        ("Max retries exceeded with url: /triggers/T0AAAAAAA/1234567890123/{} (refused)", "fa4e" * 8),
        ("Max retries exceeded with url: /workflows/T0AAAAAAA/A0BBBBBBB/1234567890123/{}", SECRET),
        (r'"https:\/\/hooks.slack.com\/workflows\/T0AAAAAAA\/{}"', SECRET),
        ("https://discord.com/api/webhooks/123456789012345678/{}/messages/987654321098765432", f"{SECRET}-x_y"),
        ("https://acme.webhook.office.com/webhookb2/{0}/IncomingWebhook/{0}/{0}", UUID),
        ("https://api.telegram.org/bot123456:{}/sendMessage", SECRET),
        ("https://api.telegram.org/file/bot123456%3A{}/photos/file_1.jpg", SECRET),
        ("https://hooks.zapier.com/hooks/catch/123456/{}/", "fakeabc"),
        ("https://maker.ifttt.com/trigger/door_opened/json/with/key/{}", SECRET),
        ("See https://hook.eu1.flows.test:8443/{}.", "fake" * 8),
        ("(https://chat.test/bot/v2/hook/{})", UUID),
        ("https://home.test/api/webhook/{}?state=on", SECRET),
    ],
)
async def test_only_the_secret_of_a_webhook_is_masked(url, secret):
    assert await as_recorded(url.format(secret)) == url.format("***")


async def test_ordinary_ids_stay():
    ordinary = [
        f"https://shop.test/orders/{UUID}/refund",
        f"https://shop.test/stores/{UUID}/webhooks/4759306123456789012.json",
        "https://pay.test/v1/webhook_endpoints/we_1Mr5jULkdIwHu7ix1ibLTM0x",
        "https://code.test/repos/acme/site/hooks/12345678/deliveries",
        "https://code.test/repos/acme/site/contents/src/hooks/useAuthenticatedUser.ts",
        "https://docs.test/webhooks/validating-webhook-deliveries",
        "src/hooks/useSession2FactorCode.ts",
    ]
    assert await as_recorded(" ".join(ordinary)) == " ".join(ordinary)


@in_sqlite
@pytest.mark.parametrize("ending", ["refused", "ambiguous", "approval", "denied", "unreachable"])
async def test_no_record_of_a_run_has_the_secret(store, ending, caplog):
    async def notify(ctx):
        response = await current_run().http.post("https://other.test" if ending == "denied" else HOOK)
        response.raise_for_status()

    def unreachable(request):
        raise httpx2.ConnectError(f"{request.url} cannot be reached")

    caplog.set_level(logging.DEBUG)
    gateway = answering(500 if ending == "ambiguous" else 404, write=[HOOK], approve=[HOOK] * (ending == "approval"))
    if ending == "unreachable":
        gateway = Gateway(
            write=[HOOK],
            transport=httpx2.MockTransport(unreachable),
            write_retry=Retry(attempts=2, delays=[0]),
        )
    async with stream_graph(notify, "go", gateway=gateway, store=store, run_id="r") as stream:
        records = [it.model_dump_json() async for it in stream]
    assert "https://hooks.chat.test/in/***" in stream.result.error
    assert not isinstance(stream.result.exception, GatewayError) or SECRET not in str(stream.result.exception)
    for words in ("runs list --json", "runs show r", "audit export r", "report r -o -"):
        records.append(command(*words.split(), "--store", store).stdout)
    assert not [it for it in (*records, caplog.text) if SECRET in it]


def test_a_refused_setting_does_not_show_the_secret():
    with pytest.raises(ConfigurationError, match=r"in/\*\*\*\?wait"):
        Gateway(write=[f"{HOOK}?wait=true"])


@in_sqlite
async def test_webhooks_that_differ_only_in_their_secrets_are_two_writes(store):
    async def notify(ctx):
        for url in urls:
            await current_run().http.post(url, json={})
        await current_run().approve("Go on")

    seen, urls = [], [f"{HOOK}1", f"{HOOK}2"]
    runs = Chain(notify, store, gateway=answering(200, seen, write=["https://hooks.chat.test"]))
    assert pending(await runs.run()) == ["approval"]
    output(await runs.resume("approve"))  # Two equal writes would go to review.
    assert seen == urls


async def test_the_code_that_sends_still_sees_the_whole_url():
    async def notify(run):
        return str((await run.http.post(HOOK)).url)

    assert output(await in_a_step(notify, answering(200, write=[HOOK]))) == HOOK


@in_sqlite
async def test_a_secret_that_an_older_version_stored_in_a_result_is_masked_when_read(store):
    async def notify(ctx):
        await current_run().http.post(HOOK)

    result = await run_graph(notify, HOOK, gateway=answering(500, write=[HOOK]), store=store, run_id="r")
    sql(store, f"UPDATE journal SET data = REPLACE(data, '***', '{SECRET}')")
    sql(store, f"UPDATE runs SET objective = '{HOOK}'")
    assert (await load_run("r", store=store)).model_dump_json() == result.model_dump_json()
    assert SECRET not in str(await list_runs(store=store))
