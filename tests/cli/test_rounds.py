"""The last lines of `improve`."""

from oneiro.cli.rounds import describe_rounds


def test_a_round_says_what_its_counts_are_of():
    score = {"success": 0.25, "episodes": 16}
    round_ = {"number": 1, "promoted": False, "reason": "It was not measured.", "warnings": []}
    round_ |= {"exploring": score, "imagined": score, "measured": None, "safety_budgets": {}}
    run = {"promoted": False, "policy": "baseline", "report": "report.html", "safety_budgets": {}}
    text = describe_rounds(run | {"rounds": [round_], "real_episodes": 16, "budget": 16})
    assert "Measured 25.0% in 16 exploring episodes. Imagined 25.0%, over 16 episodes." in text
