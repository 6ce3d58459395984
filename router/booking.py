"""A request's claim on a worker, from the moment it is routed."""

from router.fleet import Fleet, Member, Prompt


class Booking:
    """Both ways of ending it may be repeated, in any order."""

    def __init__(self, fleet: Fleet, member: Member, prompt: Prompt, tokens: int) -> None:
        self.member = member
        self._fleet = fleet
        self._prompt = prompt
        self._tokens = tokens
        self.awaits_prompt = self._held = True
        member.requests += 1
        member.booked_tokens += tokens
        member.private_blocks += prompt.blocks - len(prompt.hashes)
        fleet.active.add(member.number, prompt.hashes)
        # The prefix counts as cached until the worker can say so, so that a burst lands together.
        fleet.cached.add(member.number, prompt.hashes)

    def prompt_done(self) -> None:
        if self.awaits_prompt:
            self.awaits_prompt = False
            self.member.booked_tokens -= self._tokens
            self._fleet.cached.remove(self.member.number, self._prompt.hashes)

    def release(self) -> None:
        self.prompt_done()
        if self._held:
            self._held = False
            self.member.requests -= 1
            self.member.private_blocks -= self._prompt.blocks - len(self._prompt.hashes)
            self._fleet.active.remove(self.member.number, self._prompt.hashes)
