"""Retries by class, on a virtual clock."""

import httpx2
import pytest

from agent_utilities import AmbiguousWrite, Retry
from tests.clock import now, virtual_clock
from tests.helpers import attempts, dimension, in_a_step, output, pending
from tests.site import API, DROP, HANG, REFUSE, Page, Remote

pytestmark = [pytest.mark.anyio, virtual_clock]

KEY = {"Idempotency-Key": "k1"}
SENDERS = {
    "read": lambda run: run.http.get(API),
    "idempotent": lambda run: run.http.post(API, json=1, headers=KEY),
    "write": lambda run: run.http.post(API, json=1),
}


@pytest.mark.parametrize(
    ("page", "reads", "idempotent_writes", "is_ambiguous"),
    [
        *((Page(status), 3, 2, True) for status in (408, 503)),
        (Page(429), 3, 2, False),
        (Page(503, headers={"retry-after": "1"}), 3, 2, False),
        (Page(500), 1, 1, True),
        *((Page(status), 3, 1, True) for status in (502, 504)),
        *((Page(status), 1, 1, False) for status in (200, 400, 404, 409)),
        (DROP, 3, 2, True),
        (HANG, 3, 2, True),
        (REFUSE, 3, 2, False),
    ],
)
async def test_each_class_has_its_attempts(page, reads, idempotent_writes, is_ambiguous):
    for kind, expected in {"read": reads, "idempotent": idempotent_writes, "write": 1}.items():
        remote = Remote(page)
        result = await in_a_step(SENDERS[kind], remote.gateway())
        usage = result.metadata.usage
        assert len(remote.hits) == usage.external_attempts == expected, kind
        assert usage.side_effects == (0 if kind == "read" else expected)
        assert isinstance(result.exception, AmbiguousWrite) == (is_ambiguous and kind != "read"), kind


async def test_reads_wait_2_and_8_seconds_with_jitter_and_record_why():
    firsts = set()
    for _ in range(5):
        remote = Remote(Page(503), DROP, Page())
        result = await in_a_step(SENDERS["read"], remote.gateway())
        _, second, third = (call.repeats for call in result.external_calls)
        assert second.seq == 1
        assert second.cause == "HTTP 503"
        assert third.seq == 2
        assert third.cause == "ReadError: dropped"
        assert second.delay_seconds == pytest.approx(2, rel=0.25)
        assert third.delay_seconds == pytest.approx(8, rel=0.25)
        assert remote.times[2] - remote.times[0] == pytest.approx(second.delay_seconds + third.delay_seconds)
        firsts.add(second.delay_seconds)
    assert len(firsts) == 5


@pytest.mark.parametrize(
    ("headers", "least", "most"),
    [
        ({"retry-after": "17"}, 17, 17),
        ({"retry-after": "0"}, 0, 0),
        ({"retry-after": "Fri, 01 Jan 2021 00:00:40 GMT", "date": "Fri, 01 Jan 2021 00:00:00 GMT"}, 40, 40),
        ({"retry-after": "Fri, 01 Jan 2021 00:00:40 GMT"}, 0, 0),
        *(({"retry-after": nonsense}, 1.5, 2.5) for nonsense in ("soon", "-5", "nan", "")),
    ],
)
async def test_retry_after_is_honoured_in_both_forms(headers, least, most):
    remote = Remote(Page(429, headers=headers), Page())
    await in_a_step(SENDERS["read"], remote.gateway())
    assert least <= round(remote.times[1] - remote.times[0], 6) <= most


@pytest.mark.parametrize("retry_after", ["61", "9" * 400, "Fri, 01 Jan 2100 00:00:00 GMT"])
async def test_a_wait_that_would_pass_the_deadline_is_not_slept(retry_after):
    remote, started = Remote(Page(429, headers={"retry-after": retry_after})), now()
    result = await in_a_step(SENDERS["read"], remote.gateway(), max_duration_seconds=60)
    assert output(result).status_code == 429
    assert now() == started


async def test_a_retry_with_no_room_is_denied_without_waiting():
    started = now()
    result = await in_a_step(SENDERS["read"], Remote(Page(503)).gateway(), max_external_attempts=1)
    assert dimension(result) == "external_attempts"
    assert attempts(result) == [503, "denied"]
    assert now() == started


@pytest.mark.parametrize(
    ("timeout", "seconds"), [(httpx2.USE_CLIENT_DEFAULT, 60), (5, 5), (httpx2.Timeout(9, connect=1), 9), (500, 100)]
)
async def test_an_attempt_gets_the_smaller_of_its_timeout_and_the_time_left(timeout, seconds):
    gateway = Remote(HANG).gateway(read_retry=Retry(attempts=1))
    result = await in_a_step(lambda run: run.http.get(API, timeout=timeout), gateway, max_duration_seconds=100)
    assert result.external_calls[0].duration_seconds == pytest.approx(seconds, abs=0.1)
    assert result.metadata.outcome == ("budget_exceeded" if timeout == 500 else "error")


async def test_a_gateway_sets_its_own_policy_and_keeps_the_rest_of_a_class():
    remote = Remote(Page(500))
    await in_a_step(SENDERS["read"], remote.gateway(read_retry=Retry(attempts=5, statuses=[500])))
    assert len(remote.hits) == 5
    remote = Remote(Page(502))
    await in_a_step(SENDERS["idempotent"], remote.gateway(idempotent_retry=Retry(attempts=5)))
    assert len(remote.hits) == 1


async def test_no_policy_repeats_a_plain_write_that_may_have_arrived():
    remote = Remote(REFUSE, Page(429), DROP, Page())
    result = await in_a_step(SENDERS["write"], remote.gateway(write_retry=Retry(attempts=9)))
    assert pending(result) == ["ambiguous_write"]
    assert len(remote.hits) == 3


async def test_an_idempotent_write_is_repeated_as_it_was_and_its_answer_settles_it():
    remote = Remote(DROP, Page(201))
    result = await in_a_step(SENDERS["idempotent"], remote.gateway())
    assert output(result).status_code == 201
    retry = result.external_calls[1]
    assert retry.repeats.is_ambiguous is True
    assert [(hit.headers["idempotency-key"], hit.body) for hit in remote.hits] == [("k1", b"1")] * 2


@pytest.mark.parametrize("second", [REFUSE, Page(503), Page(409), Page(422), Page(429)])
async def test_a_repeat_that_is_turned_away_leaves_the_first_attempt_ambiguous(second):
    result = await in_a_step(SENDERS["idempotent"], Remote(DROP, second).gateway())
    assert pending(result) == ["ambiguous_write"]


async def test_a_repeat_that_the_budget_denies_leaves_the_first_attempt_ambiguous():
    result = await in_a_step(SENDERS["idempotent"], Remote(DROP).gateway(), max_side_effects=1)
    assert pending(result, "budget_exceeded") == ["ambiguous_write"]


async def test_an_idempotency_key_with_another_body_is_refused():
    remote = Remote()

    async def work(run):
        for body in ({"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 2}):
            await run.http.post(API, json=body, headers=KEY)

    result = await in_a_step(work, remote.gateway())
    assert attempts(result) == [200, 200, "denied"]
    assert "another body" in result.error
