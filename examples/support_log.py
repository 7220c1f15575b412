"""Write the tutorial's log of a support bot: python -m examples.support_log

The shop is made up. A model wrote the texts, and this script casts the thumbs: up for a reply that says what
to do, down for one that does not, and one in ten at random.
"""

import json
import random
from pathlib import Path

ITEMS = ["kettle", "lamp", "toaster", "backpack", "blender", "chair", "radio", "jacket", "clock", "fan"]
TOPICS = [
    (
        ["My {} arrived broken.", "The {} I got is damaged.", "My new {} does not work."],
        "Sorry about that! Open Orders, pick the {} and choose Replace.",
    ),
    (
        ["Where is my {}?", "My {} has not arrived.", "When will the {} get here?"],
        "Sorry for the wait! Open Orders, pick the {} and choose Track.",
    ),
    (
        ["Can I send the {} back?", "I want a refund for my {}.", "How do I return the {}?"],
        "Of course! Open Orders, pick the {} and choose Return.",
    ),
    (
        ["Please cancel my {}.", "I ordered the {} by mistake.", "I no longer want the {}."],
        "No problem! Open Orders, pick the {} and choose Cancel.",
    ),
]
UNHELPFUL = [
    "I am an AI and cannot help with your {}.",
    "Please contact the maker of the {}.",
    "That is unfortunate. These things happen with a {} from time to time, I am afraid.",
]


def main() -> None:
    draw, rows = random.Random(0), []
    for questions, helpful in TOPICS:
        for question in (own for own in questions for _ in range(2)):
            for item in ITEMS:
                good = draw.random() < 0.5
                reply = (helpful if good else draw.choice(UNHELPFUL)).format(item)
                thumb = draw.choice(["up", "down"]) if draw.random() < 0.1 else "up" if good else "down"
                asked = draw.choice(["", "Hi! ", "Hello. ", "Help! "]) + question.format(item)
                turns = [
                    {"role": "user", "content": asked},
                    {"role": "assistant", "content": reply, "feedback": thumb},
                ]
                rows.append({"messages": turns})
    with Path("support.jsonl").open("x", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in draw.sample(rows, len(rows)))


if __name__ == "__main__":
    main()
