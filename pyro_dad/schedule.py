"""What changes in the course of a fit."""

from .loss import SequentialPCE

SHORT = 4  # experiments of up to this many trials always gain from looking ahead
_TRYING = (0.35, 0.5)
_WINDOWS = ((0.3, 0.35), (0.425, 0.5), (0.56, 0.62))  # before, during and after that try


class Schedule:
    """The learning rate, and the stepwise gradient's exploration and look-ahead, at each share of the budget.

    Training starts with the one-step gradient, which has far less noise. The look-ahead is then tried for a while. It
    returns for the rest of the fit if the information was higher with it than, on average, just before and after.
    Sharp posteriors rule it out: their gains are underestimated, and looking ahead learns to exploit that.
    """

    def __init__(self, T: int, peak_rate: float, warm_up: float) -> None:
        self.T, self.peak_rate, self.warm_up = T, peak_rate, warm_up
        self.tallies = [[0.0, 0] for _ in _WINDOWS]

    def rate(self, done: float) -> float:
        return self.peak_rate * min(0.01 + done / self.warm_up, 1 - done)

    def apply(self, loss: SequentialPCE, done: float) -> None:
        loss.curiosity = 0.4 * (1 - done) ** 4 + 0.01 * (1 - done)
        loss.leash = 0.05 * max(0.0, 1 - 2 * done) ** 2 if loss.gradient == "auto" else 0.0
        if self.T <= SHORT:
            loss.look_ahead = min(1.0, done / 0.05)
        elif loss.sharp:
            loss.look_ahead = 0.0
        else:
            loss.look_ahead = float(_TRYING[0] <= done < _TRYING[1] or (done >= _WINDOWS[-1][1] and self._helped()))

    def note(self, done: float, information: float) -> None:
        for tally, (start, end) in zip(self.tallies, _WINDOWS):
            if start <= done < end and information == information:
                tally[:] = tally[0] + information, tally[1] + 1

    def _helped(self) -> bool:
        if not all(count for _, count in self.tallies):
            return False
        before, during, after = (total / count for total, count in self.tallies)
        return during > (before + after) / 2
