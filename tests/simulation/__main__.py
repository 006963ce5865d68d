import sys
import tempfile

import pydantic_ai

from tests.simulation.trial import play

pydantic_ai.BANNER_ENABLED = False
with tempfile.TemporaryDirectory() as folder:
    world = play(int(sys.argv[1]), f"{folder}/runs.db")
print(*world.diary, sep="\n")
sys.exit(bool(world.violations))
