"""Problems for the recipes grpo-arithmetic-small and grpo-calculator-small, and the second one's tool.

`python -m examples.arithmetic` writes the folders arithmetic/ and calculator/. No two problems have the same
two numbers, so a test problem is unseen in either order.
"""

import json
import operator
import random
import re
from pathlib import Path

from transformers.utils import get_json_schema

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
TEST_PROBLEMS, DEMONSTRATIONS = 300, 32


def calculate(expression: str) -> int:
    """Do a sum.

    Args:
        expression: As in 1 + 2.
    """
    if not (parts := re.fullmatch(r"(\d{1,20}) *([-+*]) *(\d{1,20})", expression.strip())):
        raise ValueError("give two whole numbers, with +, - or * between them")
    return OPERATIONS[parts[2]](int(parts[1]), int(parts[3]))


def problems(numbers: range, signs: str) -> list[dict]:
    draw = random.Random(0)
    pairs = draw.sample([(a, b) for a in numbers for b in numbers if a >= b], 2000 + TEST_PROBLEMS)
    sums = [f"{a} {draw.choice(signs)} {b}" for a, b in pairs]
    return [{"prompt": f"What is {own}?", "sum": own, "answer": calculate(own)} for own in sums]


def demonstration(problem: dict, *, with_the_tool: bool) -> dict:
    call = {
        "type": "function",
        "function": {"name": "calculate", "arguments": {"expression": problem["sum"]}},
    }
    use = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": str(problem["answer"])}]
    question = {"role": "user", "content": problem["prompt"]}
    answer = {"role": "assistant", "content": f"It is {problem['answer']}."}
    if with_the_tool:
        return {"messages": [question, *use, answer], "tools": [get_json_schema(calculate)]}
    return {"messages": [question, answer]}


def write(path: str, rows: list[dict]) -> None:
    Path(path).parent.mkdir(exist_ok=True)
    with Path(path).open("x", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def main() -> None:
    easy, hard = problems(range(10, 100), "+-"), problems(range(100, 1000), "+-*")
    for folder, rows in (("arithmetic", easy), ("calculator", hard)):
        write(f"{folder}/test.jsonl", rows[:TEST_PROBLEMS])
        write(f"{folder}/train.jsonl", rows[TEST_PROBLEMS:-DEMONSTRATIONS])
    for name in ("with_tool", "without_tool"):
        shown = [demonstration(row, with_the_tool=name == "with_tool") for row in hard[-DEMONSTRATIONS:]]
        write(f"calculator/{name}.jsonl", shown)


if __name__ == "__main__":
    main()
