"""A request between its arrival and its last token, and the jobs that attempt it."""

from dataclasses import dataclass

from relay_protocol.errors import KvRelayError
from relay_protocol.requests import FinishReason, Logprobs, Receipt, Request, Token
from router.fleet import Prompt
from router.routing import Admitted


class Flight:
    """It keeps every token delivered, which is all that another worker needs to carry on."""

    def __init__(self, request: Request, prompt: Prompt, receipt: Receipt) -> None:
        self.request = request
        self.prompt = prompt
        self.receipt = receipt
        self.job = 0  # the current attempt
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
        if token.finish is not None:
            del self.outputs[token.choice]


@dataclass(slots=True)
class Job:
    """One attempt. It outlives its flight if that ends while the blocks are still moving."""

    number: int
    flight: Flight
    booked: Admitted
    transferring: bool  # from `Receive` until decode promotes it
