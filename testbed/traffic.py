"""Traffic in which every answer is checked against plain transformers."""

import random

from testbed.fleets import under_load
from testbed.models import random_prompt

ANSWER_TOKENS = 3


class CheckedTraffic:
    """A few documents, each with a few questions, so that requests hit locally and on peers."""

    def __init__(self, reference, documents=6, questions=2):
        self.prompts = [
            random_prompt(512, f"document {document}") + random_prompt(9, f"question {question}")
            for document in range(documents)
            for question in range(questions)
        ]
        self.answers = [reference.generate(prompt, ANSWER_TOKENS)[0] for prompt in self.prompts]
        self.answered = 0

    def ask(self, fleet, replica=None, number=None, **options):
        number = random.randrange(len(self.prompts)) if number is None else number
        answer = fleet.complete(self.prompts[number], replica, max_tokens=ANSWER_TOKENS, **options)
        assert answer.tokens == self.answers[number]
        self.answered += 1
        return answer

    def flowing(self, fleet, **options):
        return under_load(lambda client: self.ask(fleet, **options), clients=2)
