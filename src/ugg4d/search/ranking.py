"""Ranking of candidates by a verifier's scores."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ugg4d.search.depth_score import Scores
from ugg4d.search.verifier import Abstention, Geometry, PaperVerifier


@dataclass(frozen=True)
class Ranking:
    scores: dict[str, Scores]
    """By subject, `pose` or `depth`. A subject that was not scored is absent."""
    abstentions: dict[str, str]
    """The reason for each subject that could not be scored."""

    def get_winner(self, subject: str) -> int:
        """Return the best candidate for `subject`; if unscored, for the other subject; if neither is scored, 0."""
        scores = self.scores.get(subject, next(iter(self.scores.values()), np.zeros(1)))
        return int(scores.argmin())

    def get_result(self, index: int) -> tuple[dict[str, float], tuple[str, ...]]:
        """Return the scores of candidate `index`, and the subjects that it won."""
        scores = {subject: float(scores[index]) for subject, scores in self.scores.items()}
        return scores, tuple(subject for subject in ("pose", "depth") if self.get_winner(subject) == index)

    def select_best(self, count: int) -> list[int]:
        """Select `count` candidates round-robin from the subjects' rankings, always including each winner."""
        rankings = np.array([scores.argsort(kind="stable") for scores in self.scores.values()])
        interleaved = list(dict.fromkeys(rankings.T.ravel().tolist()))
        winner_count = len({self.get_winner(subject) for subject in self.scores})
        return sorted(interleaved[: max(count, winner_count)]) or [0]


def rank_candidates(
    verifier: PaperVerifier, candidates: Sequence[Geometry], subjects: Sequence[str] = ("pose", "depth")
) -> Ranking:
    scorers = {"pose": verifier.score_poses, "depth": verifier.score_depths}
    scores, abstentions = {}, {}
    for subject in subjects:
        try:
            scores[subject] = scorers[subject](candidates)
        except Abstention as reason:
            abstentions[subject] = str(reason)
    return Ranking(scores, abstentions)
