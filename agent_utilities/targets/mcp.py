"""A graph file's MCP servers: the keys of an entry, which can be pasted from an editor, and their tools' names."""

import logging
import re
import shutil
import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from io import StringIO
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator
from pydantic_ai import RunContext
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset

from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.printing import decoded
from agent_utilities.models.text import digest
from agent_utilities.targets.problems import RefusedKey

logger = logging.getLogger("agent_utilities")

# What OpenAI, Anthropic, Gemini and Bedrock all take for a tool's name.
_VALID_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_MOST_READABLE_CHARACTERS, _MOST_OF_A_TOOLS_NAME, _DIGEST_CHARACTERS = 55, 40, 8

_SIGNING_IN = 'nobody is here to sign in. Put a token in headers, as Authorization: "Bearer ${TOKEN}"'
_NO_SANDBOX = "there is no sandbox here. Give a command that starts the server in one, or take this out to do without"
_REFUSED = {
    "headersHelper": "no command is run to make headers. Put them in headers, with ${NAME} for a secret",
    **dict.fromkeys(("oauth", "auth", "authProviderType"), _SIGNING_IN),
    **dict.fromkeys(("sandbox", "sandboxEnabled"), _NO_SANDBOX),
}
# Some editors count a timeout in seconds, up to an hour, and others in milliseconds.
_LEAST_MILLISECONDS, _MOST_SECONDS = 1_000, 3_600
_MOST_SECONDS_TO_START = 60  # The default of 5 is too little for npx or uvx to fetch a server.
_TRANSPORTS = {"stdio": "stdio", "local": "stdio", "sse": "sse"}
"""By the editors' words for them. Every other word is one for streamable HTTP."""

_Type = Literal["stdio", "local", "sse", "http", "streamable-http", "streamable_http", "streamableHttp"]
_Word = Annotated[
    str,
    BeforeValidator(lambda it: str(it).lower() if isinstance(it, bool) else it),
    WithJsonSchema({"type": ["string", "number", "boolean"]}),
]


class McpServerSpec(BaseModel):
    """An MCP server, with the keys that it has in an editor's mcpServers."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, coerce_numbers_to_str=True)

    command: str | None = None
    args: list[_Word] | None = None
    env: dict[str, _Word] | None = None
    envFile: str | None = None
    """A file of NAME=value lines for the command. Those in env come first."""
    cwd: str | None = None
    url: str | None = None
    serverUrl: str | None = None
    """The same as url."""
    httpUrl: str | None = None
    """The same as url, with type: http."""
    headers: dict[str, _Word] | None = None
    type: _Type | None = None
    """By default, stdio for a command, sse for a url with /sse in its path, and otherwise http."""
    transport: _Type | None = None
    """The same as type."""
    transportType: _Type | None = None
    """The same as type."""
    timeout: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """How long a call may take: seconds if it is under 1,000, and milliseconds if it is over 3,600."""
    disabled: bool = False
    includeTools: list[str] | None = None
    """The only tools to offer, by the server's own names for them."""
    tools: list[str] | None = None
    """The same as includeTools, with * for all."""
    excludeTools: list[str] = []
    """Tools not to offer, by the server's own names for them."""
    disabledTools: list[str] = []
    """The same as excludeTools."""

    # These grant what needs no granting here, or are for an editor's own screens and file watchers.
    autoApprove: list[str] | bool = []
    alwaysAllow: list[str] | bool = []
    trust: bool = False
    sandboxEnabled: Literal[False] = False
    description: str | None = None
    gallery: str | bool | None = None
    version: _Word | None = None
    dev: dict[str, Any] | None = None
    watchPaths: list[str] = []

    @model_validator(mode="before")
    @classmethod
    def _refuse_keys(cls, entry: Any) -> Any:
        for key, value in entry.items() if isinstance(entry, dict) else ():
            if key in _REFUSED and (key not in cls.model_fields or value is not False):
                raise RefusedKey(key, f"{_REFUSED[key]}.")
        return entry

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.disabled:
            return self
        if self.timeout and _LEAST_MILLISECONDS <= self.timeout <= _MOST_SECONDS:
            raise RefusedKey("timeout", "editors differ on whether that is seconds or milliseconds. Give under 1000 s.")
        given = [key for key in ("command", "url", "serverUrl", "httpUrl") if getattr(self, key)]
        if len(given) != 1:
            raise ValueError(f"it has both {given[0]} and {given[1]}" if given else "it needs either command or url")
        for key in ("headers",) if self.command else ("args", "env", "envFile", "cwd"):
            if getattr(self, key):
                raise ValueError(f"{key} does not go with {given[0]}")
        allowed = {"stdio"} if self.command else {"http"} if self.httpUrl else {"http", "sse"}
        for key, transport in self._transports().items():
            if transport not in allowed:
                raise RefusedKey(key, f"{getattr(self, key)} does not go with {given[-1]}.")
            allowed, given = {transport}, [f"{key}: {getattr(self, key)}"]
        return self

    def offers(self, tool: str) -> bool:
        """Whether the server's tool of this name passes every filter."""
        return (
            (self.includeTools is None or tool in self.includeTools)
            and (self.tools is None or tool in self.tools or "*" in self.tools)
            and tool not in self.excludeTools
            and tool not in self.disabledTools
        )

    def filtered(self) -> set[str]:
        """Return the names that its filters list."""
        return {*(self.includeTools or ()), *(self.tools or ()), *self.excludeTools, *self.disabledTools} - {"*"}

    def toolset(self, name: str, folder: Path) -> AbstractToolset[Any]:
        """Return the server's toolset, not yet connected, or raise `ConfigurationError`."""
        from fastmcp.client.transports import SSETransport, StdioTransport, StreamableHttpTransport
        from pydantic_ai.mcp import MCPToolset  # Slow to import.

        options: dict[str, Any] = {"id": name, "init_timeout": _MOST_SECONDS_TO_START}
        if self.timeout:
            options["read_timeout"] = self.timeout / 1_000 if self.timeout > _MOST_SECONDS else self.timeout
        if self.command:
            cwd = folder / Path(self.cwd or ".").expanduser()
            if " " in self.command and not (self.args or shutil.which(self.command) or (cwd / self.command).exists()):
                raise ConfigurationError("Its command is no program. Put the program there, and the rest in args.")
            env = (_variables_in(folder / Path(self.envFile).expanduser()) if self.envFile else {}) | (self.env or {})
            return MCPToolset[Any](StdioTransport(self.command, self.args or [], env or None, str(cwd)), **options)
        url = str(self.url or self.serverUrl or self.httpUrl)
        if not url.startswith(("http://", "https://")):
            raise ConfigurationError("Its url must start with http:// or https://.")
        if not (self.httpUrl or self._transports()):
            return MCPToolset[Any](url, headers=self.headers, **options)
        kind = SSETransport if "sse" in self._transports().values() else StreamableHttpTransport
        return MCPToolset[Any](kind(url, headers=self.headers), **options)

    def _transports(self) -> dict[str, str]:
        """Return the transport that each key names: stdio, sse or http."""
        words = {"type": self.type, "transport": self.transport, "transportType": self.transportType}
        return {key: _TRANSPORTS.get(word, "http") for key, word in words.items() if word}


def _variables_in(path: Path) -> dict[str, str]:
    from dotenv import dotenv_values

    try:
        text = decoded(path.read_bytes())
    except OSError as error:
        raise ConfigurationError(f"Its envFile, {path}, could not be read: {error.strerror}.") from None
    if text is None:
        raise ConfigurationError(f"Its envFile, {path}, is not text. Save it as UTF-8.")
    found = dotenv_values(stream=StringIO(text), interpolate=False)
    return {name: value for name, value in found.items() if value is not None}


@dataclass
class ServerTools(WrapperToolset[Any]):
    """The tools of one server that its entry offers, under names that every provider takes."""

    name: str
    spec: McpServerSpec
    taken: Collection[str]
    """The names of the agent's own tools."""
    servers: Mapping[str, "ServerTools"] = field(repr=False, compare=False)
    """All of the agent's servers, by name."""
    own_names: dict[str, str] = field(default_factory=dict)
    """The server's name for each tool, by the model's."""

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        taken = set(self.taken)
        for other in self.servers.values():
            if self.name.startswith(f"{other.name}_"):  # The tool b_c of a, and c of a_b, would both be a_b_c.
                taken.update(await other.get_tools(ctx))
        tools, listed = {}, await super().get_tools(ctx)
        if unknown := sorted(self.spec.filtered() - listed.keys()):
            _warn_of_unknown_tools(self.name, ", ".join(unknown), ", ".join(listed))
        for own_name, tool in listed.items():
            if self.spec.offers(own_name):
                name = f"{self.name}_{own_name}"
                if name in taken or not _VALID_NAME.fullmatch(name):
                    name = _made_up_name(self.name, own_name)
                self.own_names[name] = own_name
                tools[name] = replace(tool, toolset=self, tool_def=replace(tool.tool_def, name=name))
        return tools

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        own_name = self.own_names[name]
        tool = replace(tool, tool_def=replace(tool.tool_def, name=own_name))
        return await super().call_tool(own_name, tool_args, replace(ctx, tool_name=own_name), tool)


@cache
def _warn_of_unknown_tools(server: str, unknown: str, known: str) -> None:
    logger.warning("The MCP server %r has no tool %s, which its entry filters by. It has: %s", server, unknown, known)


def _made_up_name(server: str, tool: str) -> str:
    """Return a valid name that reads like `server_tool`, and ends in a digest of the two to keep it distinct.

    Stored runs resume by it, so it must never change.
    """
    start, end = _cleaned(server), _cleaned(tool)[:_MOST_OF_A_TOOLS_NAME]
    start = start if start[:1].isalpha() else f"mcp_{start}"
    start = start[: _MOST_READABLE_CHARACTERS - len(end) - 1].rstrip("_")
    return "_".join(filter(None, [start, end, digest([server, tool])[:_DIGEST_CHARACTERS]]))


def _cleaned(name: str) -> str:
    unaccented = "".join(it for it in unicodedata.normalize("NFKD", name) if not unicodedata.combining(it))
    return "_".join(re.findall(r"[A-Za-z0-9]+", unaccented))
