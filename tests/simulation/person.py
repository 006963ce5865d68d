"""The person who answers questions, approves calls and settles writes."""

import asyncio

ASKED_USD, EDITED_USD = 100, 40


class Person:
    def __init__(self, world):
        self.expected = {}
        """By id, the script of each question, and of each tool use."""
        self.approved_usd = {}
        """By tool use, what the person has allowed it to pay."""
        self._world = world
        self._answered = {}
        """By question, the step or the item that asked."""

    async def approver(self, request):
        use = self.expected[request.details["id"]]
        self._world.bills.largest_hold["side_effects"] = 1  # Nobody is asked about a write that has no room.
        if use.approval.after_seconds is None:
            return None
        await asyncio.sleep(use.approval.after_seconds)
        decision = self._on_a_call(use)
        return True if decision == "approve" else decision

    def decide(self, pending):
        """Give the decisions for a resume. Those on writes follow from what was really made."""
        decisions = {}
        for it in pending:
            if it.kind == "question":
                decisions[it.id] = self._on_a_question(it)
            elif it.kind == "approval":
                decisions[it.id] = self._on_a_call(self.expected[it.details["id"]])
            else:
                self._world.seen["ambiguous writes decided"] += 1
                write = it.details["id"] if isinstance(it.details, dict) else it.details
                # A tool that returned has done its work, even if it wrote only through the gateway.
                has_returned = isinstance(it.details, dict) and "has a stored answer" in it.summary
                decisions[it.id] = "happened" if has_returned or self._world.applied[write] else "resend"
        return decisions

    def hear(self, pending):
        for it in pending:
            if it.kind == "question":
                self.require_unanswered(_id_of(it))

    def require_unanswered(self, id):
        self._world.require("question", id not in self._answered, f"{id} was answered, and is asked again")

    def forget_answers_to(self, task):
        """A retry or a new plan asks again."""
        self._answered = {id: asker for id, asker in self._answered.items() if asker != task}

    def _on_a_question(self, pending):
        self._answered[id := _id_of(pending)] = pending.step_id
        if pending.details:
            self._world.seen["deferred calls answered"] += 1
            return "answer", id
        answer = self.expected[id].answer
        self._world.seen["questions answered" if answer else "questions refused"] += 1
        return ("answer", answer.isoformat()) if answer else "refuse"

    def _on_a_call(self, use):
        decision = use.approval.decision
        self._world.note(f"{use.id}: {decision}")
        self._world.seen[f"calls decided {decision}"] += 1
        if decision == "refuse":
            return "refuse", "It is too much."
        self.approved_usd[use.id] = EDITED_USD if decision == "edit" else ASKED_USD
        return ("approve", {"usd": EDITED_USD}) if decision == "edit" else "approve"


def _id_of(question):
    return question.details["args"]["id"] if question.details else question.summary
