import functools
import textwrap

import pytest

import pinfold

parse = functools.cache(pinfold.Policy.parse)


@pytest.fixture
def evaluate():
    """`evaluate(source, *rules, **names)`, in exec mode, under exactly those rules."""

    def evaluate(source, /, *rules, **names):
        return pinfold.guarded_eval(textwrap.dedent(source), names=names, mode="exec", policy=parse("\n".join(rules)))

    return evaluate


@pytest.fixture
def agent(evaluate):
    """The same, on top of the agent preset."""
    return lambda source, /, *rules, **names: evaluate(source, "eval-preset=agent", *rules, **names)
