"""A request between its arrival and its last token, and the jobs that attempt it."""

from dataclasses import dataclass

from relay_protocol.errors import KvRelayError
from relay_protocol.requests import FinishReason, Logprobs, Receipt, Request, Token
from relay_protocol.views import Route
from router.fleet import Prompt
from router.routing import Admitted


@dataclass(slots=True)
class Attempt:
    """When the router heard of each stage of a job."""

    route: Route
    routed: float
    reserved: float | None = None  # decode has blocks for a remote prompt
    prefilled: float | None = None
    promoted: float | None = None  # decode has received it


class Flight:
    """It keeps every token delivered, which is all that another worker needs to carry on."""

    def __init__(self, request: Request, prompt: Prompt, receipt: Receipt) -> None:
        self.request = request
        self.prompt = prompt
        self.receipt = receipt
        self.job = 0  # the current attempt
        self.attempts: list[Attempt] = []
        self.generated = 0
        self.last_finish = FinishReason.STOP  # of the choice that ended last
        self.outputs: dict[int, list[int]] = {  # of the choices that go on
            choice: [] for choice in range(request.sampling.n)
        }
        self.unread: list[Token] = []
        self.prompt_logprobs: list[Logprobs] = []
        self.cut_short: FinishReason | None = None
        self.error: KvRelayError | None = None

    @property
    def ended(self) -> bool:
        return not self.outputs

    def accept(self, token: Token) -> None:
        output = self.outputs.get(token.choice)
        if output is None:
            return  # the choice was ended here while the token was on its way
        output.append(token.id)
        self.unread.append(token)
        self.generated += 1
        if token.finish is not None:
            self.last_finish = token.finish
            del self.outputs[token.choice]


@dataclass(slots=True)
class Job:
    """One attempt. It outlives its flight if that ends while the blocks are still moving."""

    number: int
    flight: Flight
    booked: Admitted
    attempt: Attempt
    transferring: bool  # from `Receive` until decode promotes it
