from agent_utilities.cli.app import app

app(prog_name="agent-utilities")
