"""Builds a `Setup` from a graph file. Every mistake is reported with its line."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_ai import Agent, AgentSpec, Tool
from pydantic_ai.agent.spec import ModelSpec
from pydantic_ai.models import Model
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset

from agent_utilities.gateway.tools import gateway_tools
from agent_utilities.graph.definition import AgentGraph, Specialist
from agent_utilities.graph.state import PAGING_TOOL
from agent_utilities.models.errors import ConfigurationError
from agent_utilities.models.plan import Plan, Step
from agent_utilities.targets import specs
from agent_utilities.targets.document import Document
from agent_utilities.targets.imports import imported
from agent_utilities.targets.mcp import ServerTools
from agent_utilities.targets.problems import KeyPath, problems_in
from agent_utilities.targets.setup import Setup


def setup_of(document: Document, path: Path) -> Setup[Any, Any]:
    """Build the `Setup` of a graph file. Unless the document `needs_models`, no provider is set up."""
    return _Builder(document, path.absolute()).setup()


class _Builder:
    """Builds the parts of one graph file, and reports each mistake at its place in the file."""

    def __init__(self, document: Document, path: Path) -> None:
        self._document, self._path, self._folder = document, path, path.parent

    def setup(self) -> Setup[Any, Any]:
        file = self._validated()
        specialists = {name: self._specialist(name, spec) for name, spec in file.specialists.items()}
        roles = {name: self._role(getattr(file, name), name) for name in ("planner", "synthesizer", "verifier")}
        output_type = self._import(file.output_type, "output_type") if file.output_type else None
        options = file.model_dump(include={"max_concurrency", "max_replans"})
        options["wrap_up"] = self._model(file.wrap_up, "wrap_up")
        if isinstance(file.planner, specs.PlanSpec):
            with self._at("planner", "steps"):
                AgentGraph(specialists, roles["planner"])
        with self._at():
            name = file.name or self._path.stem
            graph: AgentGraph[Any, Any] = AgentGraph(
                specialists, output_type=output_type, name=name, **roles, **options
            )
        return Setup(
            graph, budget=file.budget, guards=file.guards, deps=file.deps, prices=file.prices, gateway=file.gateway
        )

    def _validated(self) -> specs.GraphFile:
        data = self._document.data
        if not isinstance(data, dict):
            raise self._document.error(((), "a graph file needs the keys planner and specialists."))
        if isinstance(gateway := data.get("gateway"), dict):
            self._resolve_references(gateway)
        try:
            return specs.GraphFile.model_validate(data)
        except ValidationError as error:
            raise self._document.error(*problems_in(specs.GraphFile, error.errors(), data)) from None

    def _resolve_references(self, gateway: dict[str, Any]) -> None:
        if isinstance(approver := gateway.get("approver"), str):
            gateway["approver"] = self._import(approver, "gateway", "approver")
        for scope in gateway["ssh"] if isinstance(gateway.get("ssh"), list) else ():
            for key in ("client_key", "known_hosts"):
                if isinstance(scope, dict) and isinstance(scope.get(key), str):
                    scope[key] = self._folder / Path(scope[key]).expanduser()

    def _specialist(self, name: str, spec: specs.AgentSpecialist | specs.FunctionSpecialist) -> Specialist[Any]:
        worker = self._role(spec, "specialists", name)
        description = spec.description if isinstance(spec, specs.FunctionSpecialist) else None
        args = self._import(spec.args, "specialists", name, "args") if spec.args else None
        with self._at("specialists", name):
            return Specialist(
                worker,
                description=description,
                budget=spec.budget,
                effect=spec.effect,
                args=args,
                retries=spec.step_retries,
            )

    def _role(self, spec: object, *place: str) -> Any:
        match spec:
            case specs.PlanSpec():
                return Plan(steps=[Step(**dict(step)) for step in spec.steps])
            case specs.FunctionEntry():
                return self._import(spec.function, *place, "function")
            case specs.AgentEntry():
                return self._agent(spec, place)
        return self._model(spec, *place)

    def _model(self, given: Any, *place: str) -> Any:
        """Import a model that is given as `file.py:name`, and return anything else as it is.

        A model's name has a colon too, so a `Model` of the user's own has to be named by its file.
        """
        if not isinstance(given, str) or ".py:" not in given:
            return given
        if not isinstance(model := self._import(given, *place), Model):
            raise self._document.error((place, f"it is a {type(model).__name__}, not a pydantic-ai Model."))
        return model

    def _agent(self, spec: specs.AgentEntry, place: tuple[str, ...]) -> Agent[Any, Any]:
        if spec.model is None and not spec.capabilities:
            raise self._document.error((place, "it needs a model, such as openai:gpt-5.2, or a function."))
        model = self._model(spec.model, *place, "model") if isinstance(spec.model, str) else None
        if isinstance(spec.model, ModelSpec) and not self._document.needs_models:
            model = spec.model.name  # Only a name can be left unresolved.
        found = [self._tool(tool, (*place, "tools", index)) for index, tool in enumerate(spec.tools)]
        tools = [it for it in found if isinstance(it, Tool)]
        toolsets = [it for it in found if isinstance(it, AbstractToolset)]
        gateway = [gateway_tools()] if spec.gateway_tools else []
        in_toolsets = (name for it in [*toolsets, *gateway] if isinstance(it, FunctionToolset) for name in it.tools)
        taken = {PAGING_TOOL, *in_toolsets, *(it.name for it in tools)}
        toolsets += [*self._mcp_servers(spec, taken, place), *gateway]
        with self._at(*place), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return Agent.from_spec(
                AgentSpec.model_construct(**{name: getattr(spec, name) for name in AgentSpec.model_fields}),
                model=model,
                name=spec.name or place[-1],
                tools=tools,
                toolsets=toolsets,
                defer_model_check=not self._document.needs_models,
            )

    def _tool(self, spec: specs.ToolSpec, place: KeyPath) -> Tool[Any] | AbstractToolset[Any]:
        found, metadata = self._import(spec.function, *place), {"effect": spec.effect} if spec.effect else {}
        with self._at(*place):
            if isinstance(found, Tool):
                if spec.effect or spec.requires_approval:
                    raise ConfigurationError("This is a Tool already, so set its effect and approval on that.")
                return found
            if isinstance(found, AbstractToolset):
                found = found.with_metadata(**metadata) if metadata else found
                return found.approval_required() if spec.requires_approval else found
            if not callable(found):
                raise ConfigurationError(f"It is a {type(found).__name__}, not a function, a Tool or a toolset.")
            return Tool(found, metadata=metadata or None, requires_approval=spec.requires_approval)

    def _mcp_servers(self, agent: specs.AgentEntry, taken: set[str], place: KeyPath) -> list[ServerTools]:
        servers: dict[str, ServerTools] = {}
        for name, spec in agent.mcp_servers.items():
            if not spec.disabled:
                with self._at(*place, "mcp_servers", name):
                    servers[name] = ServerTools(spec.toolset(name, self._folder), name, spec, taken, servers)
        return list(servers.values())

    def _import(self, reference: str, *place: str | int) -> Any:
        with self._at(*place):
            return imported(reference, self._folder)

    @contextmanager
    def _at(self, *place: str | int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise self._document.error((place, " ".join(str(error).split()))) from error
