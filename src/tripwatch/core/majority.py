"""The commonest of the recent error types, in constant space."""

LONGEST_LEAD = 3


class CommonestError:
    """A Boyer-Moore vote. The lead is capped, so that old errors cannot outvote new ones."""

    __slots__ = ("lead", "leader")

    def __init__(self) -> None:
        self.leader, self.lead = "", 0

    def clear(self) -> None:
        self.lead = 0

    def add(self, vote: str) -> None:
        if not self.lead:
            self.leader = vote
        self.lead = min(self.lead + 1, LONGEST_LEAD) if vote == self.leader else self.lead - 1
