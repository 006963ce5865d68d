import os

# Logfire is installed for one test. Its pydantic plugin would slow the start of every process.
os.environ["PYDANTIC_DISABLE_PLUGINS"] = "__all__"
