"""`oneiro compare`"""

from __future__ import annotations

from oneiro.api.compare import CompareOptions, compare
from oneiro.cli.scores import describe_scores

Args, FUNCTION = CompareOptions, compare
summarise = describe_scores
