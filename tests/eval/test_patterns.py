"""`re` in evaluated source runs on another engine, and must give what `re` gives."""

import random
import re

import pytest

import pinfold

ATOMS = [*r"a A ß é . \w \W \d \D \s \S \b \B ^ $ \A \Z [^\W\d_] [\w-] [^a] [^\S\n] { {e} \1 # \n".split(), " "]
GROUPS = "( (?: (?P<n> (?= (?! (?<= (?<! (?> (?i: (?-i: (?s: (?(1)".split()
REPEATS = "* + ? *? +? {2} {,2}".split()
FLAGS = [0, 0, re.I, re.A, re.M | re.S, re.X]
# With a combining accent, a superscript, a separator and a vowel sign, on which the two engines disagree.
LETTERS = "aaAßSé e\u0301²\x1c1_\n{कि-"
SPANS = "import re\n[(found.span(), found.groups()) for found in re.finditer(pattern, text, flags)]"


def generated(choose, depth):
    if depth == 0:
        return choose(ATOMS)
    first, second = generated(choose, depth - 1), generated(choose, depth - 1)
    return choose([first, first + second, f"{first}|{second}", first + choose(REPEATS), f"{choose(GROUPS)}{first})"])


def test_generated_patterns_match_as_in_re(agent):
    chance, compared = random.Random(1), 0
    for _ in range(1500):
        pattern, flags, text = generated(chance.choice, 3), chance.choice(FLAGS), "".join(chance.choices(LETTERS, k=6))
        if chance.random() < 0.1:
            pattern, text = pattern.encode(), text.encode()
        try:
            expected = [(found.span(), found.groups()) for found in re.finditer(pattern, text, flags)]
        except re.error:
            continue
        assert agent(SPANS, pattern=pattern, text=text, flags=flags) == expected, (pattern, text, flags)
        compared += 1
    assert compared > 800


def test_a_group_can_choose_ascii(agent):
    assert agent(r"import re; re.findall(r'(?a:\w+)\w', 'abéé')") == ["abé"]


def test_a_pattern_that_is_slow_to_compile_is_refused(agent):
    source = r"import re; re.compile(r'\b' * count).groups"
    assert agent(source, "eval-timeout=1s", count=10) == 0
    with pytest.raises(pinfold.EvalInterrupted, match="too long to compile"):
        agent(source, "eval-timeout=1s", count=9000)
