"""How likely the target is to make the pick that a draft model made."""

from math import exp, log

from greenroom.kernels.noise import exponential_noise, noise_key
from greenroom.kernels.step import Chunk
from greenroom.messages.sampling import Logprobs

RIVALS = 8  # How many of the likeliest tokens to weigh a pick against.
_DOUBT = 1.0  # How far a logit of the target's usually is from the draft's.


def chance_of(token: int, logprobs: Logprobs, chunk: Chunk) -> float:
    """It goes by the pick's lead over its rivals once the noise is added, since the target will add the same.

    So an unlikely token that the noise favours can be a surer guess than a likely one that only just won.
    """
    assert chunk.sampling
    sampling, allowed = chunk.sampling, chunk.allowed
    key = noise_key(sampling.seed, sampling.choice, chunk.start + len(chunk.tokens))

    def score(token: int, logprob: float) -> float:
        return logprob - sampling.temperature * log(exponential_noise(key, token))

    def is_rival(other: int) -> bool:
        let = allowed is None or (other // 8 < len(allowed) and allowed[other // 8] >> other % 8 & 1)
        return bool(let) and other != token and other not in chunk.banned

    rivals = [score(*rival) for rival in logprobs.top if is_rival(rival[0])]
    if allowed is None and (rest := 1 - sum(exp(logprob) for _, logprob in logprobs.top)) > 0:
        rivals.append(log(rest))
    own = score(token, logprobs.chosen)
    # One that is ahead lost to a filter, a bias or a penalty, which the logprobs leave out. It counts as a near thing.
    return 1 / (1 + sum(exp(min(rival - own, 0) / _DOUBT) for rival in rivals))
