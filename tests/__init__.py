import gc
import os

# Logfire is installed for one test. Its pydantic plugin would slow the start of every process.
os.environ["PYDANTIC_DISABLE_PLUGINS"] = "__all__"
gc.set_threshold(50_000)  # By default it goes through all that the SDKs import, again and again.
