import pytest

from pinfold import ConfigSyntaxError, Policy
from pinfold._cli import main
from pinfold._policy import select_policy
from pinfold._policy.language.keys import KEYS
from support.manual import blocks

pytestmark = pytest.mark.filterwarnings("error")


def test_every_limit_has_a_value_and_nothing_of_the_host_is_granted():
    policy = Policy.parse("preset=agent")
    assert all(policy.limit(key) for key in KEYS if key.startswith("limit-"))
    assert not any(map(policy.rules_for, ("expose-ro", "expose-rw", "env", "net")))
    assert policy.allows_system_programs and policy.deny_call("os.setuid") and not policy.import_rule("settings")


def test_the_manual_lists_its_rules(folder, capsys):
    (listed,) = [block for block in blocks("docs/policy.md", "ini") if "limit-threads" in block]
    (folder / "listed").write_text(listed)
    (folder / "preset").write_text("preset=agent")
    assert main(["diff", "listed", "preset"]) == 0 and "the same rights" in capsys.readouterr().out


def test_explicit_rules_win_in_any_order_and_when_added_later():
    for text in ("preset=agent\nlimit-memory=4GB", "limit-memory=4GB\npreset=agent"):
        assert Policy.parse(text).limit("limit-memory") == 4 << 30
    added = select_policy(Policy.parse("preset=agent"), ["limit-time=1s", "python-api=DENY:*", "python-import=app"])
    assert added.limit("limit-time") == 1 and added.limit("limit-threads") == 256
    assert added.deny_call("os.fork") and added.deny_call("threads") and added.import_rule("app")
    assert Policy.parse("preset=agent\neval-preset=calculator").deny_call("builtins.eval")


def test_a_preset_of_the_eval_layer_is_told_apart():
    with pytest.raises(ConfigSyntaxError, match="write eval-preset=calculator"):
        Policy.parse("preset=calculator")
