"""The first seeds of the simulation. reports/simulation.md has thousands."""

import subprocess
import sys

import pytest

from tests.simulation.breaks import BREAKS
from tests.simulation.trial import CHAT_EVERY, play, play_chat, play_spending, play_writing

SEEDS, AT_A_TIME = 100, 20


@pytest.mark.parametrize("first", range(0, SEEDS, AT_A_TIME))
@pytest.mark.parametrize("program", [play_spending, play_writing])
def test_no_check_fails(program, first, tmp_path):
    found = {seed: program(seed, tmp_path / "runs.db").violations for seed in range(first, first + AT_A_TIME)}
    assert {seed: it for seed, it in found.items() if it} == {}, "Replay one with python -m tests.simulation SEED."


@pytest.mark.parametrize("seed", range(0, SEEDS, CHAT_EVERY))
def test_no_check_fails_in_a_chat(seed, tmp_path):
    assert play_chat(seed, tmp_path / "runs.db").violations == []


@pytest.mark.parametrize("title", BREAKS)
def test_a_broken_engine_is_noticed(title, tmp_path):
    broken = BREAKS[title]
    assert any(broken.is_noticed(seed, tmp_path / "runs.db") for seed in range(broken.seed, broken.seed + 200))


def test_a_seed_with_a_chat_and_resumes_plays_the_same_in_another_process(tmp_path):
    worlds = ((seed, play(seed, tmp_path / "runs.db")) for seed in range(CHAT_EVERY, SEEDS, CHAT_EVERY))
    seed, world = next((seed, it) for seed, it in worlds if it.seen["resumes"] and len(it.diary) > 40)
    replay = subprocess.run([sys.executable, "-m", "tests.simulation", str(seed)], capture_output=True, text=True)
    assert (replay.returncode, replay.stdout) == (0, "\n".join(world.diary) + "\n")
